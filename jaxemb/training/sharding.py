"""A state that is too large for one device, of which each holds a shard: FSDP, or ZeRO-3.

A matrix and its optimiser's totals are cut along one axis. A step gathers a matrix where it is
used, and sends each part of its gradient to the device that has that shard (Rajbhandari et al.
2020). Where the devices do not divide the matrices, groups of neighbours each hold all the shards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.errors import JaxembError
from jaxemb.nn.linear import Shard
from jaxemb.progress import abbreviate
from jaxemb.trained import Params
from jaxemb.training.learner import Learner, State

WHOLE = -1
_GROUPS, _SHARDS = "groups", "shards"


def shard_axis(shape: Sequence[int], shards: int) -> int:
    """The axis along which an array is cut, or WHOLE."""
    if shards == 1 or len(shape) < 2:
        return WHOLE
    return next((axis for axis, size in enumerate(shape) if size % shards == 0), WHOLE)


def held(shapes: Any, shards: int) -> int:
    """The bytes that one device holds."""
    return sum(
        leaf.size
        * leaf.dtype.itemsize
        // (1 if shard_axis(leaf.shape, shards) == WHOLE else shards)
        for leaf in jax.tree.leaves(shapes)
    )


def count_shards(shapes: Any, devices: int) -> int:
    """The divisor of `devices` that leaves each the least."""
    divisors = [shards for shards in range(1, devices + 1) if devices % shards == 0]
    return min(divisors, key=lambda shards: held(shapes, shards))


@dataclass(frozen=True)
class _Gather:
    """An all-gather whose gradient is added up in float32. Equal ones share a traced block."""

    axis: int
    groups: tuple[tuple[int, ...], ...] | None

    def __call__(self, part: Array, dtype: Any) -> Array:
        among: Any = {"tiled": True, "axis_index_groups": self.groups}

        def scatter(change: Array) -> Array:
            change = change.astype(jnp.float32)
            return jax.lax.psum_scatter(change, AXIS, scatter_dimension=self.axis, **among)

        @jax.custom_gradient
        def gather(part: Array) -> tuple[Array, Callable[[Array], Array]]:
            whole = jax.lax.all_gather(part.astype(dtype), AXIS, axis=self.axis, **among)
            return whole, scatter

        return gather(part)


class Sharding:
    """One device's view of parameters of these `shapes`.

    `gathers_itself` is true of the names of the parts whose layers take a Shard.
    """

    def __init__(
        self,
        shapes: Params,
        shards: int,
        devices: int,
        gathers_itself: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.shards, self._gathers_itself = shards, gathers_itself
        self._axes = jax.tree.map(lambda leaf: shard_axis(leaf.shape, shards), shapes)
        grid = np.arange(devices).reshape(-1, shards)
        self._groups = tuple(map(tuple, grid.tolist())) if len(grid) > 1 else None
        self._twins = grid.T.tolist() if len(grid) > 1 else None  # They hold the same shard.

    def unshard(self, params: Params) -> Params:
        """The gradient that comes back through it is this device's shard of its group's sum."""

        def unshard(path: Any, part: Array, axis: int) -> Array | Shard:
            if axis == WHOLE:
                return part
            gather = _Gather(axis, self._groups)
            is_later = self._gathers_itself(path[0].key)
            return Shard(part, gather) if is_later else gather(part, part.dtype)

        return jax.tree.map_with_path(unshard, params, self._axes)

    def add_up(self, gradients: Params) -> Params:
        """Completes the sum over all devices, once for each step."""

        def add_up(part: Array, axis: int) -> Array:
            if axis == WHOLE:
                return jax.lax.psum(part, AXIS)
            return jax.lax.psum(part, AXIS, axis_index_groups=self._twins) if self._twins else part

        return jax.tree.map(add_up, gradients, self._axes)

    def clip_by_global_norm(self, limit: float) -> optax.GradientTransformation:
        """optax's would see only this device's shards."""

        def squares(part: Array, axis: int) -> Array:
            return jnp.sum(part**2) / (self.shards if axis == WHOLE else 1)

        def clip(gradients: Params, params: Params) -> Params:
            own = sum(jax.tree.leaves(jax.tree.map(squares, gradients, self._axes)))
            norm = jnp.sqrt(jax.lax.psum(own, AXIS, axis_index_groups=self._groups))
            return jax.tree.map(lambda part: part * (limit / jnp.maximum(norm, limit)), gradients)

        return optax.stateless(clip)


class Placement:
    """Where a run's state lies, in the two forms that it takes.

    A checkpoint has global arrays of the model's own shapes, whatever the devices. `pmap` has
    arrays of one process's devices, in which the shards of a sharded matrix lie along a first axis.
    Both forms of a whole array use the same memory.
    """

    def __init__(self, learner: Learner, devices: Sequence[Any]) -> None:
        self._learner, self._devices = learner, devices
        self._mesh = Mesh(np.array(devices).reshape(-1, learner.shards), (_GROUPS, _SHARDS))
        self.shapes = jax.tree.map(self._placed, learner.shapes())
        self.device_axes = device_axes(self.shapes, learner.shards)

    def _placed(self, leaf: Any) -> jax.ShapeDtypeStruct:
        axis = shard_axis(leaf.shape, self._learner.shards)
        spec = PartitionSpec() if axis == WHOLE else PartitionSpec(*[None] * axis, _SHARDS)
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=NamedSharding(self._mesh, spec)
        )

    def first_state(self, seed: int, start: Params) -> State:
        """It takes what parameters and rows it can from `start`. No device makes more than its
        shards.
        """
        wanted = self.shapes.params
        arrays = {name: value for name, value in start.items() if hasattr(value, "shape")}
        short = {name: rows for name, rows in arrays.items() if rows.shape != wanted[name].shape}
        start = {name: value for name, value in start.items() if name not in short}

        def without_start(state: State) -> State:
            params, opt_state = state
            return State({name: params[name] for name in params.keys() - start.keys()}, opt_state)

        state = jax.jit(
            lambda seed: without_start(self._learner.init(jax.random.key(seed))),
            out_shardings=jax.tree.map(lambda leaf: leaf.sharding, without_start(self.shapes)),
            compiler_options=_options_to_run_once(self._devices[0].platform),
        )(np.uint32(seed))
        given = jax.tree.map(_put, start, {name: wanted[name] for name in start})
        for name, rows in short.items():
            fill = jax.jit(_with_first_rows, out_shardings=wanted[name].sharding, donate_argnums=0)
            given[name] = fill(state.params[name], _put(rows, wanted[name]), len(rows))
        return state._replace(params=state.params | given)

    def as_local(self, state: State) -> State:
        own = parallel.local(self._devices)

        def convert(array: jax.Array) -> jax.Array:
            on = {shard.device: shard.data for shard in array.addressable_shards}
            if shard_axis(array.shape, self._learner.shards) == WHOLE:
                return _assemble(array.shape, parallel.local_sharding(own), map(on.get, own))
            shards = [on[device][None] for device in own]
            shape = (len(own), *shards[0].shape[1:])
            return _assemble(shape, parallel.local_sharding(own, parallel.AXIS), shards)

        return jax.tree.map(convert, state)

    def as_global(self, state: State) -> State:
        """Shards are copied on their devices."""
        return jax.tree.map(self._as_global, state, self.shapes)

    def _as_global(self, array: jax.Array, like: Any) -> jax.Array:
        is_sharded = array.ndim > like.ndim
        shards = (shard.data[0] if is_sharded else shard.data for shard in array.addressable_shards)
        return _assemble(like.shape, like.sharding, shards)

    def whole_params(self, state: State) -> Params:
        """From the local form, a whole copy on each of this process's devices."""

        def join(array: jax.Array, like: Any) -> jax.Array:
            if array.ndim == like.ndim:
                return array
            everywhere = NamedSharding(self._mesh, PartitionSpec())
            whole = jax.jit(_same, out_shardings=everywhere)(self._as_global(array, like))
            copies = (shard.data for shard in whole.addressable_shards)
            return _assemble(like.shape, parallel.local_sharding(self._devices), copies)

        return jax.tree.map(join, state.params, self.shapes.params)


def device_axes(shapes: State, shards: int) -> Any:
    """For `pmap`: 0 where the local form has an axis of devices, and otherwise None."""
    if shards == 1:
        return None
    return jax.tree.map(lambda leaf: None if shard_axis(leaf.shape, shards) == WHOLE else 0, shapes)


def _assemble(shape: tuple[int, ...], sharding: NamedSharding, arrays: Any) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))


def _put(array: Any, like: Any) -> jax.Array:
    """A copy, since a step reuses the memory of its state. Any rows that it lacks are zero."""

    def shard(part: Any) -> np.ndarray:
        made, found = np.zeros(like.sharding.shard_shape(like.shape), like.dtype), array[part]
        made[tuple(map(slice, np.shape(found)))] = found
        return made

    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def _with_first_rows(table: jax.Array, given: jax.Array, rows: int) -> jax.Array:
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, table.shape, 0) < rows, given, table)


def _same(array: jax.Array) -> jax.Array:
    return array


def _options_to_run_once(platform: str) -> dict[str, Any] | None:
    """They halve the time to compile for a CPU, unless JAX is set to optimise still less."""
    if platform != "cpu" or jax.config.values.get("jax_disable_most_optimizations"):
        return None
    return {"xla_backend_optimization_level": 1}


def state_bytes(learner: Learner) -> int:
    """Those of the weights and the optimiser's state, on one device."""
    return held(learner.shapes(), learner.shards)


def check_fits(learner: Learner, hardware: Hardware) -> None:
    """Raises if the state alone is more than a device can hold."""
    sharing = hardware.devices // hardware.hosts if hardware.platform == "cpu" else 1
    if (needed := state_bytes(learner)) > (has := hardware.memory / sharing):
        raise JaxembError(
            f"The model needs {abbreviate(needed)}B, and a device has {abbreviate(has)}B. "
            f"Lower --dim{' or --devices' * (sharing > 1)}, or shrink the vocabulary with "
            "--min-count or --max-vocab."
        )
