"""The parameters that a run trains, and the hooks that report their gradients."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class ParameterRegistry:
    """Every parameter of the prepared models and optimizers. A parameter's *key* is its position, on every rank."""

    def __init__(self, hooks_gradients: bool) -> None:
        self.parameters: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        #: The keys of embedding tables, and of those among them that have sparse gradients.
        self.embeddings: set[int] = set()
        self.sparse: set[int] = set()
        #: The keys whose gradients arrived outside `run_backward`, from a plain `loss.backward()`.
        self.strays: set[int] = set()
        self._hooks_gradients = hooks_gradients
        self._keys: dict[int, int] = {}
        self._unhooked: list[int] = []
        self._hooks: list[RemovableHandle] = []
        self._listener: Callable[[int], None] | None = None

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._keys

    def key_of(self, parameter: Tensor) -> int | None:
        return self._keys.get(id(parameter))

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in [parameter for parameter in parameters if parameter not in self]:
            self._keys[id(parameter)] = len(self.parameters)
            self._unhooked.append(len(self.parameters))
            self.parameters.append(parameter)
        self._add_hooks()

    def add_module(self, model: nn.Module) -> None:
        self.add(model.parameters())
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.weight in self:
                self.mark_embedding(module.weight, module.sparse)

    def mark_embedding(self, table: Tensor, is_sparse: bool = False) -> None:
        self.embeddings.add(self._keys[id(table)])
        if is_sparse:
            self.sparse.add(self._keys[id(table)])

    def replace(self, successors: Mapping[int, Tensor]) -> None:
        """Give each successor the key of the parameter whose id it is listed under."""
        for old, parameter in successors.items():
            if (key := self._keys.pop(old, None)) is not None:
                self._keys[id(parameter)], self.parameters[key] = key, parameter
                self._unhooked.append(key)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def run_backward(self, backward: Callable[[], None], on_gradient: Callable[[int], None]) -> None:
        """Call `backward`. Meanwhile, `on_gradient` gets each key whose gradient is ready."""
        self._add_hooks()
        self._listener = on_gradient
        try:
            backward()
        finally:
            self._listener = None

    def take_gradients(self) -> dict[int, Tensor]:
        """Move the gradients out of `p.grad`, and return them by key."""
        taken = {}
        for key, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                taken[key], parameter.grad = parameter.grad, None
        return taken

    def add_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        """Accumulate them into `p.grad`."""
        for key, gradient in gradients.items():
            parameter = self.parameters[key]
            if (held := parameter.grad) is None:
                parameter.grad = gradient
            else:
                parameter.grad = gradient + held if held.is_sparse else held.add_(gradient)

    def take_strays(self) -> list[Tensor]:
        """The gradients that came from a plain `loss.backward()` since the last call."""
        gradients = [self.parameters[key].grad for key in self.strays]
        self.strays.clear()
        return [gradient for gradient in gradients if gradient is not None]

    def _add_hooks(self) -> None:
        """A frozen parameter cannot take a hook, so it gets one only when it thaws."""
        if self._hooks_gradients and any(self.parameters[key].requires_grad for key in self._unhooked):
            for key in self._unhooked:
                if self.parameters[key].requires_grad:
                    self._hooks.append(self.parameters[key].register_post_accumulate_grad_hook(self._hook_for(key)))
            self._unhooked = [key for key in self._unhooked if not self.parameters[key].requires_grad]

    def _hook_for(self, key: int) -> Callable[[Tensor], None]:
        return lambda _: (self._listener or self.strays.add)(key)
