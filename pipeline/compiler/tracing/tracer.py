"""Runs a model once and records it as ATen calls that neither mutate nor alias."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from hopline import primitives
from hopline.compiler.tracing import portable
from hopline.compiler.tracing.call_sites import CallSites
from hopline.compiler.tracing.calls import (
    CREATIONS,
    DATA_SHAPE,
    EXPORT,
    Call,
    Ref,
    Site,
    Trace,
    is_random,
    leaves,
    map_leaves,
)
from hopline.compiler.tracing.decompositions import DECOMPOSITIONS, decomposed
from hopline.compiler.tracing.loops.sites import TurnLimit
from hopline.compiler.tracing.shapes_only import ShapesOnly

_OWN_FILES = {__file__, portable.__file__}
_ALIASES = {"alias", "detach", "lift_fresh", "resolve_conj", "resolve_neg"}
_WRITE_BACK: dict[str, Callable[..., Tensor]] = {
    "slice": torch.slice_scatter,
    "select": torch.select_scatter,
    "diagonal": torch.diagonal_scatter,
    "transpose": lambda _, new, a, b: new.transpose(a, b),
    "permute": lambda _, new, order: new.movedim(tuple(range(new.ndim)), tuple(order)),
    "real": lambda old, new: torch.complex(new, old.imag),
    "imag": lambda old, new: torch.complex(old.real, new),
}


@functools.cache
def _core_decompositions() -> Any:
    return torch.export.default_decompositions()


@dataclass
class _View:
    """How a view was made, so that it can be made again after a write to its parent."""

    parent: Tensor
    parent_ref: Ref  # the parent's version when the view was last recorded
    name: str
    operator: Any
    args: tuple[Any, ...]


class _ByTensor:
    """What we note of each tensor, while it lives. torch's own weak dictionary is much slower."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def get(self, tensor: Tensor) -> Any:
        entry = self._entries.get(id(tensor))
        return entry and entry[1]

    def __setitem__(self, tensor: Tensor, note: Any) -> None:
        forget = functools.partial(self._entries.pop, id(tensor))
        self._entries[id(tensor)] = weakref.ref(tensor, forget), note


class Tracer(TorchDispatchMode):
    """Sees each ATen call that a model makes, runs it, and notes it in a `Trace`.

    In inference mode, torch hands us calls such as `lstm` whole. We decompose one only until its
    parts have rules. A write in place is noted as a call that makes a new version of the tensor.
    """

    def __init__(
        self,
        has_rule: Container[str],
        paths: Mapping[int, str],
        substitutions: Mapping[int, Callable[..., Any]],
        shapes_only: ShapesOnly | None = None,
        turn_limit: TurnLimit | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._has_rule = has_rule
        self._paths = paths  # of the model's modules, by their ids
        self._substitutions = substitutions
        self._shapes_only = shapes_only
        self._turn_limit = turn_limit
        self._refs = _ByTensor()  # each tensor's present version
        self._views = _ByTensor()
        # By address, the Refs that keep a value there. They need a copy before it is written to.
        self._sharing: dict[int, list[Ref]] = defaultdict(list)
        self._trace = Trace([])
        self._label = ""  # the outermost operation now running, which is the one the user wrote
        self._paused = False
        self._keeps_calls = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports Dynamo, which takes seconds

    def record(
        self, run: Callable[..., list[Tensor]], inputs: list[Tensor], real_values: bool = False
    ) -> tuple[Trace, list[Tensor]]:
        """Unless `real_values` is set, scans take one turn, so only the shapes are right."""
        self._sites = CallSites(sys._getframe(), self._paths, _OWN_FILES)
        self._keeps_calls = not real_values  # a loop may make very many, and only outputs are read
        with torch.inference_mode(), portable.Portable(None if real_values else self), self:
            trace, outputs = self._subtrace(run, inputs)
        trace.thresholds = self._sites.thresholds
        return trace, outputs

    def _subtrace(self, run: Callable[..., Any], inputs: list[Tensor]) -> tuple[Trace, Any]:
        outer = self._trace
        trace = self._trace = Trace([self._bind(x, from_data=True) for x in inputs])
        try:
            outputs = run(*inputs)
            trace.outputs = [self._ref(y) for y in leaves(outputs)]
        finally:
            self._trace = outer
        return trace, outputs

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _bind(self, tensor: Tensor, from_data: bool) -> Ref:
        ref = self._refs[tensor] = Ref(tuple(tensor.shape), tensor.dtype)
        if not from_data:
            ref.value = tensor
            if self._keeps_calls:
                self._sharing[tensor.untyped_storage().data_ptr()].append(ref)
            if self._shapes_only:
                self._shapes_only.constants.append(ref)
        return ref

    def _ref(self, tensor: Tensor) -> Ref:
        """Its present version. A tensor that we have not seen is a weight."""
        view = self._views.get(tensor)
        if view and self._ref(view.parent) is not view.parent_ref:
            view.parent_ref = self._ref(view.parent)
            with self:
                self._refs[tensor] = self._ref(view.operator(view.parent, *view.args))
        return self._refs.get(tensor) or self._bind(tensor, from_data=False)

    def version_of(self, tensor: Tensor) -> Ref:
        """For a substitution, which may want to note something about a tensor's present value."""
        return self._ref(tensor)

    def _site(self, name: str) -> Site:
        return self._sites.of(name, sys._getframe(1))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return self._run(func, args, kwargs or {}, from_data=True)
        kwargs = kwargs or {}
        name = func._schema.name.split("::")[1]
        outer = self._label
        self._label = outer or name
        try:
            if name.endswith("_") and func._schema.is_mutable:
                return self._mutate(name, func, args, kwargs)
            return self._dispatch(name, func, args, kwargs)
        finally:
            self._label = outer

    def _dispatch(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        named, site = _by_name(func, args, kwargs), self._site(name)
        tensors = [x for x in leaves(named) if isinstance(x, Tensor)]
        values_read = tensors[1:] if name in CREATIONS else tensors
        from_data = is_random(func) or any(self._ref(x).from_data for x in values_read)
        with self:  # so that the calls which replace this one are traced in turn
            if site.key in self._substitutions:
                return self._substitutions[site.key](*named.values())
            result = _by_own_form(name, named)
            if result is NotImplemented and name not in self._has_rule and name not in _ALIASES:
                result = _by_torchs_form(func, args, kwargs, from_data)
            if result is not NotImplemented:
                return result
        if self._has_data_shape(name, func, tensors):
            self._note(Call(DATA_SHAPE, {}, site, self._label), None, from_data=True)
        result = self._run(func, args, kwargs, from_data)
        # A solver may give a conjugate view, which it does not in a probe for shapes alone.
        if name.startswith("linalg_solve"):
            result = tree_map(Tensor.resolve_conj, result)
        if tensors and result is tensors[0]:
            return result
        if name in _ALIASES:
            self._refs[result] = self._ref(args[0])
        else:
            self._note(Call(name, named, site, self._label, func), result, from_data)
        if isinstance(result, Tensor) and tensors and _shares_memory(result, tensors[0]):
            rest = tuple(named.values())[1:] if name in _WRITE_BACK else args[1:]
            self._views[result] = _View(tensors[0], self._ref(tensors[0]), name, func, rest)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, from_data: bool) -> Any:
        if self._shapes_only:
            return self._shapes_only(func, args, kwargs, from_data)
        return func(*args, **kwargs)

    def _has_data_shape(self, name: str, func: Any, tensors: list[Tensor]) -> bool:
        """Whether the input's values decide the result's shape, which Python can then read."""
        if torch.Tag.dynamic_output_shape not in func.tags:
            return False
        deciding = [x for x in tensors[1:] if x.dtype == torch.bool] if name == "index" else tensors
        return any(self._ref(x).from_data for x in deciding)

    def note_export(self, label: str, given: Any) -> None:
        """For a call that hands the values of these tensors to Python."""
        tensors = (x for x in leaves(given) if isinstance(x, Tensor))
        if not self._paused and any(self._ref(x).from_data for x in tensors):
            self._note(Call(EXPORT, {}, self._site(label), label), None, from_data=True)

    def _note(self, call: Call, result: Any, from_data: bool) -> None:
        call.args = map_leaves(lambda x: self._ref(x) if isinstance(x, Tensor) else x, call.args)
        for index, tensor in enumerate(y for y in leaves(result) if isinstance(y, Tensor)):
            ref = self._bind(tensor, from_data)
            if not self._keeps_calls:
                continue
            ref.call, ref.index = call, index
            call.outputs.append(ref)
            if not from_data:
                self._trace.computed_values += tensor.numel()
        if from_data and self._keeps_calls:
            self._trace.calls.append(call)
            if self._turn_limit:
                self._turn_limit.count(call)

    def _mutate(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Traces `add_` as `add`, then really writes it, since the model may hold other views."""
        target: Tensor = args[0]
        reshapes = torch.Tag.inplace_view in func.tags
        with self:
            new = _without_mutation(name[:-1], args, kwargs)
            if new is not None and not reshapes:
                self._assign(target, new.to(target.dtype))
        for ref in self._sharing.pop(target.untyped_storage().data_ptr(), ()):
            ref.value = self._run(torch.ops.aten.clone.default, (ref.value,), {}, from_data=False)
        from_data = new is not None and self._ref(new).from_data
        if new is None or reshapes:
            self._run(func, args, kwargs, from_data)
        else:  # to run the call again would pass by a substitution, or draw other random numbers
            self._run(torch.ops.aten.copy_.default, (target, new), {}, from_data)
        if reshapes and new is not None:
            self._views[target] = None
            self._refs[target] = self._ref(new)
        elif new is None:  # it has no pure form, so we note the call itself
            named = _by_name(func, args, kwargs)
            tensors = (x for x in leaves(named) if isinstance(x, Tensor))
            from_data = is_random(func) or any(self._ref(x).from_data for x in tensors)
            new = self._run(torch.ops.aten.clone.default, (target,), {}, from_data)
            self._note(Call(name, named, self._site(name), self._label, func), new, from_data)
            with self:
                self._assign(target, new)
        return target

    def _assign(self, target: Tensor, new: Tensor) -> None:
        """A write to a view is a new version of what it views."""
        view = self._views.get(target)
        if view is None:
            self._refs[target] = self._ref(new)
        elif view.name in _WRITE_BACK:
            self._assign(view.parent, _WRITE_BACK[view.name](view.parent, new, *view.args))
        elif view.name in _ALIASES:
            self._assign(view.parent, new)
        else:
            self._assign(view.parent, new.reshape(view.parent.shape))

    def primitive(self, function: Callable[..., Any], args: dict[str, Any]) -> Any:
        """Notes one of Hopline's own operations as a single call, whatever torch calls it makes."""
        name = function.__name__
        body = None
        if function is primitives.scan:
            body, result = self._scan_once(**args)
            flat = {key: list(leaves(args[key])) for key in ("x", "state")}
            args = {**flat, "time_axis": args["time_axis"]}
        elif function is primitives.open_blocks:
            with self._unrecorded():
                result = args["start"].clone(), torch.ones(args["start"].shape[args["time_axis"]])
        else:
            with self._unrecorded():
                result = function(**args)
        self._note(Call(name, args, self._site(name), f"hopline.{name}", body=body), result, True)
        return result

    def _scan_once(self, step: Any, state: Any, x: Any, time_axis: int) -> tuple[Trace, Any]:
        """Traces the first turn, and repeats its output so that the result has the right shape."""

        def grouped(like: Any, tensors: Any) -> Any:
            return tensors[0] if isinstance(like, Tensor) else tuple(tensors)

        with self._unrecorded():
            carried = [tensor.clone() for tensor in leaves(state)]
            frames = [tensor.select(time_axis, 0).clone() for tensor in leaves(x)]
        body, (_, y) = self._subtrace(
            lambda *_: step(grouped(state, carried), grouped(x, frames)), carried + frames
        )
        steps = next(leaves(x)).shape[time_axis]
        with self._unrecorded():
            stacked = [each.unsqueeze(time_axis) for each in leaves(y)]
            return body, grouped(y, [each.repeat_interleave(steps, time_axis) for each in stacked])


def _by_own_form(name: str, named: dict[str, Any]) -> Any:
    """The result of a call that we write in simpler ones. NotImplemented for any other."""
    if name == "to" and "other" in named:  # takes a dtype from it, not its values
        return named["self"].to(named["other"].dtype)
    if name == "where" and len(named) == 1:  # another operation under the same name
        return named["condition"].nonzero().unbind(1)
    return decomposed(name, list(named.values())) if name in DECOMPOSITIONS else NotImplemented


def _by_torchs_form(func: Any, args: Any, kwargs: Any, from_data: bool) -> Any:
    """The same, by torch's decompositions. A call on weights alone needs no rule, and can stay."""
    result = func.decompose(*args, **kwargs)
    if result is NotImplemented and from_data and func in _core_decompositions():
        return _core_decompositions()[func](*args, **kwargs)
    return result


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = _defaults(func)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def _defaults(func: Any) -> dict[str, Any]:
    return {arg.name: arg.default_value for arg in func._schema.arguments}


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != 0


def _without_mutation(name: str, args: Any, kwargs: Any) -> Tensor | None:
    """What the target will hold, by the operation's pure form. None if it has none."""
    target: Tensor = args[0]
    if name in ("copy", "fill") and isinstance(args[1], Tensor):
        return args[1].expand(target.shape).clone()
    if name in ("zero", "fill"):
        return torch.full_like(target, args[1] if name == "fill" else 0)
    pure = getattr(torch.ops.aten, "normal_functional" if name == "normal" else name, None)
    return pure(*args, **kwargs) if pure else None
