"""Views: ways to reduce a tap's maps to one vector per image."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from advprob_jax.classifiers.layers import Maps
from advprob_jax.probes.objectives import unit

Vectors = Float[Array, "batch width"]

GRAM_ORDERS = 10


def mean(maps: Maps) -> Vectors:
    return maps.mean(axis=(1, 2))


def direction(maps: Maps) -> Vectors:
    return unit(mean(maps))


def peaks(maps: Maps) -> Vectors:
    """Each channel's largest value, scaled to length one."""
    return unit(maps.max(axis=(1, 2)))


def roughness(maps: Maps) -> Vectors:
    """How much each channel differs between neighbouring pixels."""
    steps = (jnp.abs(jnp.diff(maps, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2))
    return jnp.add(*steps) / (maps.shape[1] * maps.shape[2])


def gram(maps: Maps) -> Vectors:
    """Sastry and Oore's row sums of `F^p (F^p)ᵀ` for each order p, each to the power 1/p.

    A row's sum is `F^p @ (F^p).sum(channels)`, so no Gram matrix is formed. The maps are scaled
    first, and the scale restored after, because a 20th power overflows float32.
    """
    maps = maps.reshape(len(maps), -1, maps.shape[-1])
    scale = jnp.abs(maps).max(axis=(1, 2), keepdims=True) / 16 + 1e-30
    rows = []
    for order in range(1, GRAM_ORDERS + 1):
        powers = (maps / scale) ** order
        sums = jnp.einsum("npc,np->nc", powers, powers.sum(axis=2))
        rows.append(jnp.sign(sums) * jnp.abs(sums) ** (1 / order) * scale[:, 0] ** 2)
    return jnp.concatenate(rows, axis=1)


VIEWS: dict[str, Callable[[Maps], Vectors]] = {
    view.__name__: view for view in (mean, direction, peaks, roughness, gram)
}
