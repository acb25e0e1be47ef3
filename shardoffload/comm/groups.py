"""What the library keeps for each process group, and how that is given up once the group has been destroyed.

torch does not announce `destroy_process_group`. So a group's sockets and thread are closed when nothing refers to the
group or its models any more, or else when the next model is wrapped.
"""

import weakref
from multiprocessing.util import Finalize

import torch.distributed as dist

from shardoffload.comm.sequencer import Sequencer
from shardoffload.comm.tree import is_destroyed

GroupReference = weakref.ReferenceType[dist.ProcessGroup]


class GroupState:
    """What the models that are wrapped on one process group share."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.sequencer = Sequencer(group)
        self.subgroups: dict[tuple[range, str], dist.ProcessGroup] = {}  # by members and backend
        self.connected: set[int] = set()  # the values of `shard_size` whose communicators are in use
        self._group = None if group is None else weakref.ref(group)
        self.close = Finalize(self, self.sequencer.close)  # Unlike `weakref.finalize`, it does nothing in a fork.

    def add_subgroup(self, members: range, backend: str, subgroup: dist.ProcessGroup) -> None:
        assert self._group is not None
        self.subgroups[members, backend] = subgroup
        _subgroups.append((self._group, weakref.ref(subgroup)))


_alone = GroupState(None)
_states: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()
_subgroups: list[tuple[GroupReference, GroupReference]] = []  # each after the user's group that it was made for


def state_of(group: dist.ProcessGroup | None) -> GroupState:
    """The group's state, made now if it has none. All of the group's ranks call it together."""
    for each in list(_states):
        if is_destroyed(each):
            _states.pop(each).close()
    if group is None:
        return _alone
    _destroy_orphans(set(dist.get_process_group_ranks(group)))
    if group not in _states:
        _states[group] = GroupState(group)
    return _states[group]


def resign_from_all_groups() -> None:
    for state in _states.values():
        state.sequencer.resign()


def _destroy_orphans(present: set[int]) -> None:
    """Destroys the subgroups of destroyed groups. NCCL needs all of a group's members for that, in one order."""
    for entry in list(_subgroups):
        parent, subgroup = (reference() for reference in entry)
        if subgroup is None or is_destroyed(subgroup):
            _subgroups.remove(entry)
        elif is_destroyed(parent) and present.issuperset(dist.get_process_group_ranks(subgroup)):
            dist.destroy_process_group(subgroup)
            _subgroups.remove(entry)
