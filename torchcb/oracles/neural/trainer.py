"""Gradient steps: the optimizers, their groups and schedulers, and sparse embeddings."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchcb.core import Stateful, loose
from torchcb.core.checks import check_choice, check_number
from torchcb.oracles.neural.undo import keep_entries, keep_values

OptimizerChoice = Literal["adam", "adamw", "sgd", "rmsprop"] | Callable[..., Optimizer]
Scheduler = Callable[[Optimizer], LRScheduler]
Groups = dict[str, dict[str, Any]]

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "sgd": optim.SGD,
    "rmsprop": optim.RMSprop,
}
#: An embedding with more numbers than this gets sparse gradients, though it did not ask for them.
LARGE_TABLE = 2**16
#: The optimizers that take sparse gradients, and the options that no step by rows can follow.
BY_ROWS = optim.SparseAdam, optim.SGD, optim.Adagrad
DENSE_OPTIONS = "weight_decay", "momentum", "amsgrad", "centered"


class Trainer(Stateful):
    """A module's optimizers and their schedulers. The arguments are as for `Neural`.

    A step changes only the rows of an embedding table that its minibatch touched. Where a named
    optimizer cannot do so, `SparseAdam` takes the tables. A table with one of `DENSE_OPTIONS`
    is trained as a whole, like any other weight.
    """

    module: nn.Module
    choice: OptimizerChoice
    scheduler: Scheduler | None
    groups: Groups | None
    dense: Optimizer

    def __init__(
        self,
        module: nn.Module,
        optimizer: OptimizerChoice,
        lr: float,
        scheduler: Scheduler | None,
        clip_norm: float | None,
        groups: Groups | None,
    ) -> None:
        super().__init__()
        if not callable(optimizer):
            check_choice("optimizer", optimizer, list(OPTIMIZERS))
        if not (scheduler is None or callable(scheduler)):
            raise ValueError(f"scheduler: expected a function of the optimizer, got {scheduler!r}")
        if clip_norm is not None:
            check_number("clip_norm", clip_norm, above=True)
        # Its owner saves the module.
        vars(self).update(module=module, choice=optimizer, scheduler=scheduler, groups=groups)
        self.lr, self.clip_norm = lr, clip_norm
        self.sparse: Optimizer | None = None
        self.schedulers: list[LRScheduler] = []
        self.embeddings: list[Any] = []
        if callable(optimizer) or scheduler or groups is not None:  # their faults show at once
            self.optimizers()

    def optimizers(self) -> list[Optimizer]:
        """They are built when first needed, since torch then imports its compiler."""
        if "dense" not in vars(self):
            self._build()
        return [self.dense] if self.sparse is None else [self.dense, self.sparse]

    def tables(self) -> list[Tensor]:
        """The weights that are trained row by row."""
        self.optimizers()
        return [layer.weight for layer in self.embeddings]

    @contextmanager
    def stepping(self, undo: ExitStack | None) -> Iterator[Callable[[Tensor], None]]:
        """Gives a function that takes one step down a loss. Closing `undo` takes them all back."""
        tables, parameters = self.tables(), [*self.module.parameters()]
        if undo is not None:
            self._remember(undo, tables, parameters)
        for group in self.dense.param_groups:
            if group.get("fused"):  # a layout may have changed
                moments = [s["exp_avg"] for s in self.dense.state.values() if "exp_avg" in s]
                group["fused"] = _fusable([*group["params"], *moments])
        asked = [layer.sparse for layer in self.embeddings]
        _clear_gradients(parameters)
        try:
            for layer in self.embeddings:
                layer.sparse = True
            yield lambda loss: self._step(loss, parameters, tables, undo)
        finally:
            _clear_gradients(parameters)
            for layer, sparse in zip(self.embeddings, asked, strict=True):
                layer.sparse = sparse

    def _step(
        self, loss: Tensor, parameters: list[Any], tables: list[Any], undo: ExitStack | None
    ) -> None:
        loss.backward()
        touched = [table for table in tables if table.grad is not None]
        by_rows = {id(table) for table in touched}
        for weights in parameters:
            if id(weights) in by_rows:
                grad = weights.grad if weights.grad.is_sparse else weights.grad.to_sparse(1)
                weights.grad = grad.coalesce()
            elif weights.grad is not None and weights.grad.is_sparse:
                weights.grad = weights.grad.to_dense()
        if self.clip_norm:
            grads = [weights.grad for weights in parameters if weights.grad is not None]
            grads = [grad.values() if grad.is_sparse else grad for grad in grads]
            share = (self.clip_norm / (nn.utils.get_total_norm(grads) + 1e-6)).clamp_max(1)
            torch._foreach_mul_(grads, share)
        if undo is not None:
            self._remember_rows(undo, touched)
        if self.sparse is not None:
            self.sparse.step()
            _clear_gradients(tables)
        self.dense.step()
        _clear_gradients(parameters)
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(loss.item())
            else:
                scheduler.step()

    def _remember(self, undo: ExitStack, tables: list[Tensor], parameters: list[Any]) -> None:
        """Copy all that a step changes, but for tables and their moments."""
        by_rows = {id(table) for table in tables}
        tensors = [p for p in parameters if p.requires_grad and id(p) not in by_rows]
        for optimizer in self.optimizers():
            keep_entries(undo, optimizer.state, *optimizer.state.values(), *optimizer.param_groups)
            for weights, slots in optimizer.state.items():
                own = [slot for slot in slots.values() if isinstance(slot, Tensor)]
                tensors += [slot for slot in own if not (slot.ndim and id(weights) in by_rows)]
        keep_values(undo, [*tensors, *self.module.buffers()])
        for scheduler in self.schedulers:
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))

    def _remember_rows(self, undo: ExitStack, tables: list[Any]) -> None:
        """Copy the rows that have a gradient, of these tables and of their moments."""
        for table in tables:
            slots = self.optimizers()[-1].state.get(table, {}).values()
            rows = table.grad.indices()[0]
            for whole in (table.detach(), *(s for s in slots if isinstance(s, Tensor) and s.ndim)):
                undo.callback(whole.index_copy_, 0, rows, whole[rows])

    def _build(self) -> None:
        choice, parameters = self.choice, [*self.module.parameters()]
        if callable(choice):
            dense = _checked(choice(self._grouped(parameters), lr=self.lr))
        else:
            fused = choice in ("adam", "adamw") and _fusable(parameters)  # several times faster
            options = {"fused": True} if fused else {}
            dense = OPTIMIZERS[choice](self._grouped(parameters), lr=self.lr, **options)
        for name, options in (self.groups or {}).items():
            for option in options:
                check_choice(f"groups[{name!r}]", option, sorted(dense.defaults))
        self.schedulers = self._scheduled(dense)  # first, since it may give SGD a momentum
        embeddings = _embeddings(self.module, dense)
        if type(dense) in BY_ROWS:
            self.embeddings = embeddings
        elif embeddings and not callable(choice):
            self.embeddings = embeddings
            groups = self._grouped([*{id(e.weight): e.weight for e in embeddings}.values()])
            self.sparse = optim.SparseAdam(groups, lr=self.lr)
            self.schedulers += self._scheduled(self.sparse)
        self.dense = dense

    def _scheduled(self, optimizer: Optimizer) -> list[LRScheduler]:
        if self.scheduler is None:
            return []
        if not isinstance(scheduler := self.scheduler(optimizer), LRScheduler):
            raise ValueError(f"scheduler: expected an LRScheduler, got {scheduler!r:.60}")
        return [scheduler]

    def _grouped(self, parameters: list[Any]) -> list[Any]:
        """These parameters, each in the group with the longest name that its own starts with."""
        if (groups := self.groups) is None:
            return parameters
        if not isinstance(groups, Mapping) or not all(isinstance(g, dict) for g in groups.values()):
            example = "{'encoder': {'lr': 1e-5}}"
            raise ValueError(f"groups: expected such as {example}, got {groups!r:.60}")
        owners, longest_first = {}, sorted(groups, key=len, reverse=True)
        for name, weights in self.module.named_parameters():
            within = (group for group in longest_first if f"{name}.".startswith(f"{group}."))
            owners[id(weights)] = next(within, "")
        if unused := groups.keys() - owners.values():
            raise ValueError(f"groups: expected names of layers or weights, got {min(unused)!r}")
        members = {g: [p for p in parameters if owners[id(p)] == g] for g in ("", *groups)}
        return [
            {"params": own, "name": group or "default", **groups.get(group, {})}
            for group, own in members.items()
            if own
        ]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        groups = [group for optimizer in self.optimizers() for group in optimizer.param_groups]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.schedulers:  # some cycle Adam's betas, which as a tuple are not saved with it
            state = [s.state_dict() for s in self.schedulers], [g.get("betas") for g in groups]
            destination |= {f"{prefix}schedule/{k}": v for k, v in loose.pack(state).items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        optimizers, packed = self.optimizers(), {}
        for key in [key for key in state if key.startswith(prefix + "schedule/")]:
            packed[key.rpartition("/")[2]] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *rest)
        if bool(packed) != bool(self.schedulers):
            raise ValueError(
                "scheduler: expected one if, and only if, the state was saved with one"
            )
        if packed:
            saved, betas = loose.unpack(packed, self._device, None)
            for scheduler, own in zip(self.schedulers, saved, strict=True):
                scheduler.load_state_dict(own)
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            for group, pair in zip(groups, betas, strict=True):
                group.update({"betas": pair} if pair else {})


def _checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, optim.LBFGS):
        raise ValueError(
            "optimizer: expected a torch optimizer that steps without a closure, "
            f"got {type(optimizer).__name__}"
        )
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise ValueError(
            "optimizer: it comes with a scheduler, whose state would not be saved; "
            "pass that as scheduler=lambda optimizer: ..."
        )
    return optimizer


def _embeddings(module: nn.Module, optimizer: Optimizer) -> list[Any]:
    """The embeddings that ask for sparse gradients or are large, if their options allow them."""
    groups = (group for group in optimizer.param_groups if any(map(group.get, DENSE_OPTIONS)))
    whole = {id(weights) for group in groups for weights in group["params"]}
    layers = [e for e in module.modules() if isinstance(e, nn.Embedding | nn.EmbeddingBag)]
    places = [id(p) for _, p in module.named_parameters(remove_duplicate=False)]

    def suits(layer: Any) -> bool:
        plain = not layer.scale_grad_by_freq and getattr(layer, "mode", "") != "max"
        return plain and layer.weight.numel() > LARGE_TABLE and places.count(id(layer.weight)) == 1

    free = (e for e in layers if e.weight.requires_grad and id(e.weight) not in whole)
    return [layer for layer in free if layer.sparse or suits(layer)]


def _fusable(tensors: Sequence[Tensor]) -> bool:
    """The fused kernels are silently wrong for a strided tensor, and refuse a complex one."""
    return all(
        not nn.parameter.is_lazy(tensor) and tensor.is_contiguous() and tensor.is_floating_point()
        for tensor in tensors
    )


def _clear_gradients(parameters: list[Any]) -> None:
    """`zero_grad` without its profiler hooks, which weigh on a small network's step."""
    for parameter in parameters:
        parameter.grad = None
