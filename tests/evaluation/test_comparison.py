import html.parser

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import advprob_jax as ap
from advprob_jax.detectors.sharing import form_teams
from tests import toy

CLEAN, TURNED = toy.pictures(100, seed=3)[0], toy.pictures(100, seed=4)[0].swapaxes(1, 2)


def test_shared_passes_give_each_detector_its_own_figures(fitted):
    detectors = {name: fitted(name) for name in ("advprob", "input-preprocessing", "one-pass")}
    sets = {"turned": TURNED, "static": toy.static(100), "attacked": "fgsm"}

    evaluation = ap.evaluate(detectors, CLEAN, sets, groups={"natural": ["turned", "static"]})

    assert [team.plan.passes for team in form_teams(detectors)] == [11]
    for name, detector in detectors.items():
        areas = [
            roc_auc_score(np.arange(200) >= 100, detector.score(np.r_[CLEAN, sets[each]]).score)
            for each in ("turned", "static")
        ]
        assert evaluation.metrics(name, "turned").auroc == pytest.approx(areas[0], abs=2e-3)
        assert evaluation.metrics(name, "natural").auroc == pytest.approx(np.mean(areas), abs=2e-3)
    assert evaluation.metrics("one-pass", "attacked").auroc > 0.95


def test_detectors_with_other_statistics_do_not_share_them(fitted, classifier, train, val):
    other = ap.fit(classifier, train[0][:100], val, method="rmds")
    evaluation = ap.evaluate([fitted("rmds"), other], CLEAN, TURNED)
    for name, detector in evaluation.detectors.items():
        np.testing.assert_allclose(
            evaluation.sides(name, "set 1")[0], detector.score(CLEAN).score, atol=1e-3
        )


def test_images_that_were_fitted_on_are_reported(fitted, train, val, caplog):
    images = np.r_[CLEAN, val[0][:7], train[0][:3]]
    summary = ap.evaluate(fitted("msp"), images, TURNED).to_json()["msp"]
    assert summary["id"]["overlap"] == {"val": 7, "train": 3}
    assert "7 images of in-distribution were given to msp as val" in caplog.text


def test_the_report_stands_alone_and_keeps_names_as_text(fitted, tmp_path):
    name = '_<b>"é" $x^$ & co'
    folder = toy.write_folder(tmp_path / name, TURNED[:8])
    evaluation = ap.evaluate({name: fitted("advprob"), "msp": fitted("msp")}, CLEAN, {name: folder})
    ap.write_report(evaluation, tmp_path / "report.html")

    parser, attributes, texts = html.parser.HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = (
        lambda _, pairs: attributes.extend(pairs),
        texts.append,
    )
    parser.feed((tmp_path / "report.html").read_text("utf-8"))

    links = [value for key, value in attributes if key in ("src", "href")]
    assert len(links) > 2 * (3 + 24)
    assert all(link.startswith(("data:", "#")) for link in links)
    assert name in texts
    assert ("title", f"{folder}/000.png") in attributes
    assert f"{100 * evaluation.metrics('msp', name).auroc:.1f}" in texts
    (curve, _) = ap.plot_roc(evaluation, "msp").axes[0].lines
    area = np.trapezoid(curve.get_ydata(), curve.get_xdata())
    assert area == pytest.approx(evaluation.metrics("msp", name).auroc)
