"""With `plugins = troupe.mypy_plugin`, mypy checks calls through handles, and the arguments of `spawn`."""

from collections.abc import Callable
from functools import partial

from mypy.checker import TypeChecker
from mypy.nodes import ARG_NAMED, ARG_POS, CallExpr, MemberExpr, TempNode
from mypy.plugin import AttributeContext, MethodContext, Plugin
from mypy.types import CallableType, Instance, Overloaded, ProperType, Type, get_proper_type

HANDLE = "troupe._handles.Handle."
GROUP = "troupe._handles.ActorGroup."
SPAWNERS = {
    f"{owner}.{name}"
    for owner in ("troupe._node.Node", "troupe._spawning.Spawner")
    for name in ("spawn", "spawn_group", "supervise")
}


class TroupePlugin(Plugin):
    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        return partial(type_of_method, name) if f"{owner}." in (HANDLE, GROUP) and name[:1] != "_" else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return check_constructor if fullname in SPAWNERS else None


def type_of_method(name: str, context: AttributeContext) -> Type:
    """The actor's own, with its value in the future that `__getattr__` declares."""
    handle, declared = context.type, get_proper_type(context.default_attr_type)
    if not isinstance(handle, Instance) or not isinstance(declared, CallableType):
        return declared
    future = get_proper_type(declared.ret_type)
    assert isinstance(context.api, TypeChecker) and isinstance(future, Instance)
    member = MemberExpr(TempNode(handle.args[0]), name)
    member.set_line(context.context)
    method = get_proper_type(context.api.expr_checker.analyze_ordinary_member_access(member, False))

    def remote(local: CallableType) -> CallableType:
        value = awaited(get_proper_type(local.ret_type))
        if f"{handle.type.fullname}." == GROUP:
            value = context.api.named_generic_type("builtins.list", [value])
        return local.copy_modified(ret_type=future.copy_modified(args=[value]))

    if isinstance(method, Overloaded):
        return Overloaded([remote(item) for item in method.items])
    return remote(method) if isinstance(method, CallableType) else declared


def awaited(value: ProperType) -> Type:
    is_coroutine = isinstance(value, Instance) and value.type.fullname == "typing.Coroutine"
    return value.args[2] if isinstance(value, Instance) and is_coroutine else value


def check_constructor(context: MethodContext) -> Type:
    """Checks a call of the class with the arguments that are not the spawner's own."""
    passed_on = [
        (argument, kind, name)
        for formal, arguments, kinds, names in zip(
            context.callee_arg_names, context.args, context.arg_kinds, context.arg_names, strict=True
        )
        for argument, kind, name in zip(arguments, kinds, names, strict=True)
        if formal in ("arguments", "keywords")
    ]
    if context.args[0] and all(kind in (ARG_POS, ARG_NAMED) for _, kind, _ in passed_on):
        values, kinds, names = map(list, zip(*passed_on, strict=True)) if passed_on else ([], [], [])
        call = CallExpr(context.args[0][0], values, kinds, names)
        call.set_line(context.context)
        context.api.get_expression_type(call)
    return context.default_return_type


def plugin(_version: str) -> type[Plugin]:
    return TroupePlugin
