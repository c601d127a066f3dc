"""Starting and ending processes, in the way that each system needs."""

import sys

if sys.platform == "win32":
    from simherd.herd.system.windows import (
        ProcessGroup,
        dump_stack_on_request,
        end_own_group,
        kill_group,
        leave_with_guardian,
        request_stack_dump,
        ward,
        yield_to_owner,
    )
else:
    from simherd.herd.system.posix import (
        ProcessGroup,
        dump_stack_on_request,
        end_own_group,
        kill_group,
        leave_with_guardian,
        request_stack_dump,
        ward,
        yield_to_owner,
    )

__all__ = [
    "ProcessGroup",
    "dump_stack_on_request",
    "end_own_group",
    "kill_group",
    "leave_with_guardian",
    "request_stack_dump",
    "ward",
    "yield_to_owner",
]
