import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import advprob_jax as ap
from advprob_jax.data.framing import Framing
from advprob_jax.data.opening import open_images
from advprob_jax.data.source import as_floats
from advprob_jax.data.synthetic import KINDS, Synthetic
from tests import toy

IMAGES = toy.pictures(6)[0]
PICTURE, GREY = Image.fromarray(IMAGES[0]), np.repeat(IMAGES[0, :, :, :1], 3, axis=2)


def read(images, size=32):
    source = open_images(images)
    return source.read(np.arange(len(source)), Framing(size))


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned_jpeg():
    (exif := Image.Exif())[0x0112] = 6  # to be shown turned clockwise
    return encoded(PICTURE.rotate(90), "JPEG", exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encoded(Image.fromarray(GREY[..., 0]), "PNG"), GREY),
        (encoded(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "PNG"), GREY),
        (encoded(PICTURE.convert("RGBA"), "PNG"), IMAGES[0]),
        (encoded(Image.new("RGBA", (32, 32), (9, 9, 9, 0)), "PNG"), np.full_like(GREY, 255)),
        (encoded(Image.fromarray(GREY[..., 0]).convert("P"), "GIF"), GREY),
        (encoded(PICTURE.convert("CMYK"), "JPEG", quality=100), IMAGES[0]),
        (turned_jpeg(), IMAGES[0]),
    ],
    ids=["grey", "16-bit", "RGBA", "transparent", "palette", "CMYK", "orientation"],
)
def test_a_file_is_the_picture_that_a_viewer_shows(file, expected):
    np.testing.assert_allclose(read(file).images[0].astype(int), expected, atol=4)


@pytest.mark.parametrize(
    "form",
    [IMAGES / 255, IMAGES.transpose(0, 3, 1, 2), list(IMAGES), list(map(Image.fromarray, IMAGES))],
    ids=["floats", "NCHW", "arrays", "PIL"],
)
def test_every_form_in_memory_gives_the_same_pixels(form):
    np.testing.assert_allclose(as_floats(read(form).images), IMAGES / 255, atol=1e-7)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES.astype(np.float32), r"in \[0, 1\], but the array spans \[\d+, \d+\]"),
        (np.linspace(-2.4, 2.7, 48).reshape(1, 4, 4, 3), r"spans \[-2.4, 2.7\]"),
        (IMAGES.astype(int), "int64"),
        (np.zeros((2, 8, 8, 7)), "N×H×W×C"),
        ((IMAGES, [0, 1]), "6 images but labels"),
        ("no/such/folder", "no file or folder"),
    ],
)
def test_unusable_images_are_named(images, message):
    with pytest.raises(ap.InputError, match=message):
        read(images)


def test_a_nan_pixel_is_reported_and_flagged(fitted):
    images = IMAGES / 255
    images[2, 5, 5, 0] = np.nan
    result = fitted("msp").score(images)
    assert [bool(error) for error in result.error] == [False, False, True, False, False, False]
    assert (result.is_ood[2], result.prediction[2], result.class_name[2]) == (True, -1, None)
    np.testing.assert_allclose(result.score[3:], fitted("msp").score(IMAGES).score[3:], 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_picture_past_the_pixel_limit_is_refused_undecoded():
    file = bytearray(encoded(PICTURE, "PNG"))
    file[16:24] = struct.pack(">II", 13_000, 13_000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    assert "13000×13000 pixels" in read(bytes(file)).errors[0]


def test_photos_are_resized_by_the_shorter_side_and_cropped_like_torchvision():
    photo = Image.fromarray(toy.static(1, side=101)[0, :60])
    expected = np.asarray(photo.resize((67, 40), Image.Resampling.BICUBIC))[4:36, 18:50]
    np.testing.assert_array_equal(Framing(40, 32, "bicubic").frame(photo), expected)


@given(st.sampled_from(list(KINDS)), st.lists(st.integers(0, 11), min_size=1, max_size=4))
def test_a_synthetic_outlier_depends_only_on_its_index(kind, indices):
    source = Synthetic(open_images(IMAGES), kind, 12, seed=0)
    everything = read(source).images
    np.testing.assert_array_equal(
        source.read(np.array(indices), Framing(32)).images, everything[indices]
    )
    assert not np.isin(source.digests(Framing(32)), read(IMAGES).digests()).any()
