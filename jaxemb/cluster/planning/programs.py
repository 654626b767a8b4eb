"""What a program takes: traffic and scatters from HLO, FLOPs and memory from a jaxpr."""

import collections
import math
import re
from typing import Any, NamedTuple

from jax.extend import core

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|to_apply|_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")
# What a ring of n devices has each of them send, as a multiple of the result.
_SENT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
# These read all of their operands while they write. The rest can write over theirs.
_NOT_IN_PLACE = ("dot_general", "conv_general_dilated", "pallas_call", "gather", "transpose")
# Fused attention's gradient takes four products, and the scores again.
_CUDNN_PRODUCTS = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}


class Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    rest: str


class Work(NamedTuple):
    """Of one device, in one step."""

    bytes_sent: int
    values_scattered: int


def computations(text: str) -> tuple[str, dict[str, list[Instruction]]]:
    """The name of the entry, and each computation's instructions."""
    found = _COMPUTATION.findall(text)
    bodies = {
        name: [*map(Instruction._make, _INSTRUCTION.findall(body))] for _, name, body in found
    }
    return next(name for is_entry, name, _ in found if is_entry), bodies


def work_per_step(text: str, *, devices: int, steps: int) -> Work:
    """Of a program that takes so many `steps`, over which any merge is shared out."""
    entry, bodies = computations(text)
    totals: dict[str, float] = collections.defaultdict(float)

    def visit(name: str, times: float) -> None:
        results = {instruction.name: instruction.result for instruction in bodies[name]}
        for one in bodies[name]:
            operands = re.findall(r"%([\w.-]+)", one.rest)
            if one.operation == "while":
                body, test = (_attribute(one, key) for key in ("body", "condition"))
                visit(body, times * (_fixed_length(one, bodies[test]) or 1))
            elif (kind := one.operation.removesuffix("-start")) in _SENT:
                size = _result_bytes(one, kind, bodies[name])
                totals["sent"] += times * size * _SENT[kind](_group_size(one.rest) or devices)
            elif one.operation == "scatter":
                totals["scattered"] += times * sum(n for _, n in _arrays(results[operands[2]]))
            elif not one.operation.endswith(("-done", "-update")):
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(one.rest))):
                    visit(called, times)

    visit(entry, 1 / steps)
    return Work(round(totals["sent"]), round(totals["scattered"]))


def _attribute(instruction: Instruction, key: str) -> str:
    return re.findall(rf"\b{key}=%?([\w.-]+)", instruction.rest)[0]


def _fixed_length(loop: Instruction, test: list[Instruction]) -> int | None:
    """Some compilers note it. Otherwise the test compares a counter from 0 with a constant."""
    if noted := re.search(r'known_trip_count":\{"n":"(\d+)"', loop.rest):
        return int(noted[1])
    limits = [re.match(r"\d+(?=\))", one.rest) for one in test if one.operation == "constant"]
    return next((int(limit[0]) for limit in limits if limit), None)


def _result_bytes(instruction: Instruction, kind: str, body: list[Instruction]) -> float:
    """One that only starts the exchange also lists its buffers, so its other half is asked."""
    if instruction.operation != kind:
        ends = (one for one in body if one.operation == f"{kind}-done")
        name = re.compile(rf"%{re.escape(instruction.name)}[,)]")
        instruction = next((one for one in ends if name.search(one.rest)), instruction)
    return sum(bits * size / 8 for bits, size in _arrays(instruction.result))


def _arrays(result: str) -> list[tuple[int, int]]:
    """The bits of an element, and the number of elements."""
    return [
        (int(bits or 8), math.prod(map(int, filter(None, shape.split(",")))))
        for bits, shape in _ARRAY.findall(result)
    ]


def _group_size(attributes: str) -> int | None:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    counted = re.search(r"replica_groups=\[\d+,(\d+)\]", attributes)
    return int(counted[1]) if counted else None


def product_flops(jaxpr: Any) -> int:
    """Two for each multiplication in a product. XLA's own count takes a loop's body once."""
    return sum(map(_flops, _needed(getattr(jaxpr, "jaxpr", jaxpr))))


def _flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return 2 * equation.outvars[0].aval.size * terms
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        filters = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * equation.outvars[0].aval.size * kernel.size // filters
    if name in _CUDNN_PRODUCTS:
        queries = equation.invars[0].aval  # [B, T, H, d]
        return 2 * _CUDNN_PRODUCTS[name] * queries.size * queries.shape[1]
    inner = [product_flops(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "pallas_call":
        return math.prod(params["grid_mapping"].grid) * sum(inner)
    return params["length"] * sum(inner) if name == "scan" else sum(inner)


def peak_bytes(jaxpr: Any, pinned: frozenset[Any] = frozenset()) -> int:
    """The most that one device holds if it takes each operation as written, and fuses none.

    The `pinned` arguments are the caller's, and do not count. Any other array goes at its last use.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    equations = _needed(jaxpr)
    last_use = {atom: n for n, one in enumerate(equations) for atom in _variables(one.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(equations))
    peak = held = _bytes(last_use.keys() & {*jaxpr.invars} - pinned)
    for n, equation in enumerate(equations):
        if equation.primitive.name == "shard_map":  # Outside it, shapes are those of all devices.
            return peak_bytes(equation.params["jaxpr"])
        ending = {atom for atom in _variables(equation.invars) if last_use[atom] == n} - pinned
        results = _bytes(last_use.keys() & {*equation.outvars})
        if equation.primitive.name in _NOT_IN_PLACE:
            peak = max(peak, held + results)
        else:
            inner = core.jaxprs_in_params(equation.params)
            peak = max([peak, *(held + _growth(equation, body, ending) for body in inner)])
        peak = max(peak, held := held + results - _bytes(ending))
    return peak


def _growth(equation: Any, body: Any, ending: set[Any]) -> int:
    """What a call or a loop needs beyond its operands, some of which are `ending` with it."""
    pairs = list(zip(equation.invars[::-1], body.invars[::-1], strict=False))
    is_loop, results = equation.primitive.name in ("while", "scan"), [v.aval for v in body.outvars]
    # A loop reuses the memory only of what it carries from one turn to the next.
    given = {
        inner
        for outer, inner in pairs
        if _variables([outer]) & ending and (not is_loop or inner.aval in results)
    }
    is_scan = equation.primitive.name == "scan"
    stacked = _bytes(v for v in equation.outvars if is_scan and v.aval not in results)
    return peak_bytes(body, frozenset(body.invars) - given) - _bytes(given) + stacked


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that a compiler keeps. A kernel works by writing, and so has no results."""
    wanted, kept = _variables(jaxpr.outvars), []
    for equation in reversed(jaxpr.eqns):
        # Naming an axis of devices counts as an effect, but an unused collective is dropped too.
        writes = any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)
        if writes or not wanted.isdisjoint(equation.outvars):
            wanted |= _variables(equation.invars)
            kept.append(equation)
    return kept[::-1]


def _variables(atoms: Any) -> set[Any]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _bytes(variables: Any) -> int:
    return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in variables)
