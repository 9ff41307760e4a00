"""Overriding a module's methods once, by giving it a subclass, as FSDP and `torch.nn.utils.parametrize` do.

The module keeps its identity, class name, parameters, hooks and state dict keys.
"""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

_subclasses: dict[tuple[type, type], type[nn.Module]] = {}


class ModuleMixin(nn.Module):
    """Base class of the mixins that `add_mixin` takes. `super().forward` is the module's original method."""

    mixed_classes: ClassVar[tuple[type["ModuleMixin"], type[nn.Module]]]

    if TYPE_CHECKING:
        # A mixin reads the attributes of the class that it is mixed into.
        def __getattr__(self, name: str) -> Any: ...

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot find a class that was created at run time by its name.
        return _create_instance, self.mixed_classes, self.__getstate__()


def add_mixin(module: nn.Module, mixin: type[ModuleMixin]) -> None:
    """Make `module` an instance of `mixin` too. Idempotent."""
    if not isinstance(module, mixin):
        _set_class(module, _create_subclass(mixin, type(module)))


def remove_mixin(module: ModuleMixin) -> None:
    """Undo the last `add_mixin`, unless another library has subclassed the module since."""
    if "mixed_classes" in vars(type(module)):
        _set_class(module, module.mixed_classes[1])


def _set_class(module: nn.Module, module_class: type[nn.Module]) -> None:
    module.__class__ = module_class
    # accelerate's device hook calls the `forward` that it found when it was attached.
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = module_class.forward.__get__(module)


def _create_subclass(mixin: type[ModuleMixin], base: type[nn.Module]) -> type[nn.Module]:
    if (mixin, base) not in _subclasses:
        _subclasses[mixin, base] = type(base.__name__, (mixin, base), {"mixed_classes": (mixin, base)})
    return _subclasses[mixin, base]


def _create_instance(mixin: type[ModuleMixin], base: type[nn.Module]) -> nn.Module:
    return object.__new__(_create_subclass(mixin, base))
