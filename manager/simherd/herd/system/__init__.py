"""Starting and ending processes, in the way that each system needs."""

import sys

if sys.platform == "win32":
    from simherd.herd.system.windows import (
        Family,
        dump_stack_on_request,
        end_own_family,
        kill_family,
        leave_with_guardian,
        raise_descriptor_limit,
        request_stack_dump,
        ward,
        yield_to_owner,
    )
else:
    from simherd.herd.system.posix import (
        Family,
        dump_stack_on_request,
        end_own_family,
        kill_family,
        leave_with_guardian,
        raise_descriptor_limit,
        request_stack_dump,
        ward,
        yield_to_owner,
    )

__all__ = [
    "Family",
    "dump_stack_on_request",
    "end_own_family",
    "kill_family",
    "leave_with_guardian",
    "raise_descriptor_limit",
    "request_stack_dump",
    "ward",
    "yield_to_owner",
]
