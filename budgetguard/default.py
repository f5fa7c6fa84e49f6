"""The module-level names. They use a default `Guard`, which is made when it is first needed."""

import threading
from typing import Any, cast

from budgetguard.clients.planning import Binding
from budgetguard.guard import Guard, Interface
from budgetguard.tools.admin import Admin

_lock = threading.Lock()
_guard: Guard | None = None


def default_guard() -> Guard:
    global _guard
    if _guard is None:
        with _lock:
            _guard = _guard or Guard()
    return _guard


class _DefaultAdmin:
    def __getattr__(self, name: str) -> Any:
        return getattr(default_guard().admin, name)


binding = Binding(default_guard)
admin = cast(Admin, _DefaultAdmin())

_interface = Interface(default_guard)
wrap = _interface.wrap
install = _interface.install
uninstall = _interface.uninstall
task = _interface.task
balance = _interface.balance
set_cap = _interface.set_cap
reserve = _interface.reserve
paid = _interface.paid
quote = _interface.quote
on = _interface.on
trace = _interface.trace
queue = _interface.queue
audit = _interface.audit
