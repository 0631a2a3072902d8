"""Surplus allocation: how the negotiator gives unrequested quota to groups that request more than their own.

The input is a tree of `GroupEntry` with `quota`, `subtree_quota` and `requested` set. The output is each entry's
`allocated`. Current usage has no effect, except that it is included in `requested`.

`compute_fairshare` visits the tree bottom up. At each group:

1. The group is allocated min(`requested`, `quota`). Any quota left over is surplus.
2. The surplus that its children return is added to that.
3. The surplus is divided among the children that accept surplus and the group's own submitters, in proportion to
   quota and never beyond a request. Groups with zero quota get only what remains after all others are satisfied.
4. A child divides its grant inside its subtree by rule 3.
5. Surplus that the subtree cannot use is returned to the parent. At the root it stays unallocated.

Surplus therefore reaches siblings before more distant groups. A group that does not accept surplus blocks surplus
from above for its whole subtree, but still divides surplus inside the subtree and returns the rest to its parent.

Example, with three top-level groups that accept surplus:

    group  quota  requested  rule 1  first pass                 second pass  allocated
    a         50         10      10                                                 10
    b         30        100      30  40 * 30/50 = 24                     11         65
    c         20         25      20  40 * 20/50 = 16, limit 5                       25

If slot weights are off, `recover_remainders` then rounds the allocations to integers. The negotiator does that with
no tolerance, so the last bit of a double can decide which group gets a slot. Keep the order of the additions and the
parentheses, and do not use `sum`, which compensates for rounding errors.

A replay allocates the same tree about 100,000 times. A subtree is therefore recomputed only if its demand has changed
or it has received surplus from above. The result is bit-identical to a full recomputation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

type _GrantCallback = Callable[[GroupEntry, float, str], None]
"""Delivers a grant. The arguments are the receiving child, the slots and the name of the origin group."""


@dataclass(slots=True)
class _SurplusRequest:
    """One recipient's request while surplus is divided at a group."""

    child: GroupEntry | None = field(default=None, repr=False)
    """The child whose subtree makes the request, or None for the submitters of the dividing group itself."""
    weight: float = 0.0
    requested: float = 0.0
    """The slots that are still requested. This decreases as `granted` increases."""
    granted: float = 0.0

    def grant_slots(self, slots: float) -> None:
        """Move `slots` from `requested` to `granted`."""
        self.granted += slots
        self.requested -= slots


@dataclass(eq=False, slots=True)
class GroupEntry:
    """One group's inputs, working state and result in an allocation. All quantities are in slots."""

    name: str
    accepts_surplus: bool
    """Whether the subtree may receive surplus from the parent."""
    quota: float
    """The quota of the group's own submitters."""
    subtree_quota: float
    """The quota of the whole subtree, which is its weight when the parent divides surplus."""
    requested: float = 0.0
    """The demand of the group's own submitters, including the slots that they have in use."""
    parent: GroupEntry | None = field(default=None, repr=False)
    children: list[GroupEntry] = field(default_factory=list)
    allocated: float = 0.0
    """The result: the slots for the group's own submitters."""
    unmet_requested: float = 0.0
    """The part of `requested` that is not allocated yet."""
    subtree_requested: float = 0.0
    """The surplus that the subtree can still use: `unmet_requested`, plus this field of each accepting child."""
    returned_surplus: float = 0.0
    """The surplus that the subtree returned to the parent."""
    surplus_by_origin: dict[str, float] = field(default_factory=dict)
    """The surplus in `allocated` by origin, which is the group (itself or an ancestor) that collected it."""
    rounding_adjustment: float = 0.0
    """The net change that `recover_remainders` made to `allocated`."""
    is_up_to_date: bool = False
    """Whether the subtree is exactly as `compute_fairshare` would leave it, so that the call can be skipped."""
    # Both request objects are reused, because creating them costs more than dividing the surplus.
    subtree_request: _SurplusRequest = field(init=False, repr=False)
    own_request: _SurplusRequest = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.subtree_request, self.own_request = _SurplusRequest(self), _SurplusRequest()

    def set_requested(self, requested: float) -> None:
        """Set `requested`, and if it changes, invalidate this group and its ancestors."""
        if requested != self.requested:
            self.requested = requested
            ancestor: GroupEntry | None = self
            while ancestor:
                ancestor.is_up_to_date = False
                ancestor = ancestor.parent


class LazyAllocation:
    """An allocation that delivers the root's surplus to a subtree only when a group in it is queried.

    The results equal those of `compute_fairshare(root)`. Subtrees that are not queried stay up to date, so the next
    allocation skips them.
    """

    def __init__(self, root: GroupEntry) -> None:
        self._root = root
        self._deferred_grants: dict[GroupEntry, float] = {}
        compute_fairshare(root, self._defer_grant)
        root.is_up_to_date = False

    def compute_allocated(self, group: GroupEntry) -> float:
        """Deliver the deferred grants on the path from the root to `group`, and return its final `allocated`."""
        if group.parent:
            self.compute_allocated(group.parent)
            if group in self._deferred_grants:
                _grant_surplus(group, self._deferred_grants.pop(group), self._root.name, self._defer_grant)
        return group.allocated

    def _defer_grant(self, child: GroupEntry, surplus: float, origin_name: str) -> None:
        self._deferred_grants[child] = surplus


def compute_fairshare(group: GroupEntry, on_grant: _GrantCallback | None = None) -> float:
    """Allocate the subtree of `group` bottom up, and return the surplus that it cannot use.

    `on_grant` delivers the grants of `group` to its children. By default they are delivered immediately.
    """
    requested, quota = group.requested, group.quota
    allocated = quota if quota < requested else requested  # A call of `min` measurably slows a replay.
    group.allocated = allocated
    group.unmet_requested = subtree_requested = requested - allocated
    surplus = quota - allocated
    if group.surplus_by_origin:
        group.surplus_by_origin = {}
    for child in group.children:
        surplus += child.returned_surplus if child.is_up_to_date else compute_fairshare(child)
        if child.accepts_surplus:
            subtree_requested += child.subtree_requested
    group.subtree_requested = subtree_requested
    if subtree_requested > 0 and surplus > 0 and group.children:
        surplus = _allocate_surplus(group, surplus, group.name, on_grant or _grant_surplus)
    group.returned_surplus, group.is_up_to_date = surplus, True
    return surplus


def _allocate_surplus(group: GroupEntry, surplus: float, origin_name: str, on_grant: _GrantCallback) -> float:
    """Divide `surplus` among the accepting children and the own submitters of `group`, and return the unused part.

    `origin_name` is the group that collected the surplus. It is only recorded, for `quotas --explain`.
    """
    group.is_up_to_date = False
    if surplus >= group.subtree_requested:  # Every request is met in full, so weights are irrelevant.
        for child in group.children:
            if child.subtree_requested > 0 and child.accepts_surplus:
                on_grant(child, child.subtree_requested, origin_name)
        if group.unmet_requested > 0:
            _add_surplus(group, group.unmet_requested, origin_name)
        unused_surplus = surplus - group.subtree_requested
        group.subtree_requested = 0.0
        return unused_surplus

    requests = _collect_surplus_requests(group)
    if len(requests) == 1 and surplus <= requests[0].requested:  # A fast path with the same result.
        group.subtree_requested -= surplus
        requests[0].granted, surplus = surplus, 0.0
    else:
        surplus = _allocate_surplus_by_weight(group, requests, surplus)
    if surplus > 0:  # Only requests with zero quota are still unmet. They share the rest equally.
        for request in requests:
            request.weight = 1.0
        surplus = _allocate_surplus_by_weight(group, requests, surplus)
    for request in requests:
        if request.granted > 0:
            if request.child:
                on_grant(request.child, request.granted, origin_name)
            else:
                _add_surplus(group, request.granted, origin_name)
    return surplus


def _collect_surplus_requests(group: GroupEntry) -> list[_SurplusRequest]:
    """Return a request for each accepting child with unmet demand, and last one for the submitters of `group`.

    A child's weight is its `subtree_quota`, and the group's weight is its own `quota`. The group's `accepts_surplus`
    is not checked, because that flag controls only the surplus that comes from its parent.
    """
    requests = []
    for child in group.children:
        if child.subtree_requested > 0 and child.accepts_surplus:
            request = child.subtree_request
            request.weight, request.requested, request.granted = child.subtree_quota, child.subtree_requested, 0.0
            requests.append(request)
    if group.unmet_requested > 0:
        request = group.own_request
        request.weight, request.requested, request.granted = group.quota, group.unmet_requested, 0.0
        requests.append(request)
    return requests


def _allocate_surplus_by_weight(group: GroupEntry, requests: list[_SurplusRequest], surplus: float) -> float:
    """Grant `surplus` to `requests` in proportion to weight, and return the part that no weighted request can use.

    No grant exceeds its request. The slots that this limit frees are divided among the unmet requests in the next pass.
    """
    while surplus > 0:
        total_weight = total_granted = 0.0
        for request in requests:
            if request.requested > 0:
                total_weight += request.weight
        if total_weight <= 0:
            break
        is_any_grant_capped = False
        for request in requests:
            requested = request.requested
            if requested > 0:
                granted = surplus * (request.weight / total_weight)
                if granted > requested:
                    granted, is_any_grant_capped = requested, True
                request.granted += granted
                request.requested = requested - granted
                total_granted += granted
        group.subtree_requested -= total_granted
        if not is_any_grant_capped or total_granted >= surplus:
            return 0.0  # Exactly zero, so that a rounding error does not start another pass.
        surplus -= total_granted
    return surplus


def _grant_surplus(child: GroupEntry, surplus: float, origin_name: str, on_grant: _GrantCallback | None = None) -> None:
    """Deliver a grant of `surplus` to `child`, which divides it inside its subtree. Any unused part is discarded."""
    if child.children:
        _allocate_surplus(child, surplus, origin_name, on_grant or _grant_surplus)
    else:
        if surplus > child.unmet_requested:
            surplus = child.unmet_requested
        _add_surplus(child, surplus, origin_name)
        child.subtree_requested, child.is_up_to_date = child.unmet_requested, False


def _add_surplus(group: GroupEntry, surplus: float, origin_name: str) -> None:
    """Allocate `surplus` to the own submitters of `group`, and record its origin."""
    group.allocated += surplus
    group.unmet_requested -= surplus
    group.surplus_by_origin[origin_name] = surplus


def recover_remainders(group: GroupEntry) -> float:
    """Round the subtree's allocations down to integers and redistribute the fractions round robin.

    Return the remainder that the subtree cannot use, which the parent adds to its own. Call this after
    `compute_fairshare`; the surplus that it left unallocated is not redistributed.
    """
    remainder = group.allocated - math.floor(group.allocated)
    group.allocated -= remainder
    group.rounding_adjustment = 0.0 - remainder  # Avoids -0.0.
    group.is_up_to_date = False
    group.subtree_requested = group.unmet_requested = float(math.floor(group.unmet_requested + remainder + 0.5))
    for child in group.children:
        remainder += recover_remainders(child)
        if child.accepts_surplus:
            group.subtree_requested += child.subtree_requested
    return _allocate_round_robin(group, remainder) if group.children else remainder


def _allocate_round_robin(group: GroupEntry, remainder: float) -> float:
    """Grant the integer part of `remainder` round robin in the subtree of `group`, and return the unused part.

    The recipients are those of surplus, ordered by descending weight and then by descending request. A real
    negotiator first prefers the group that it served longest ago; this models its first cycle, in which all are equal.
    """
    if remainder < 1 or group.subtree_requested <= 0:
        return remainder
    requests = sorted(_collect_surplus_requests(group), key=lambda request: (-request.weight, -request.requested))
    unmet_request_count = len(requests)
    while remainder >= 1 and group.subtree_requested > 0 and unmet_request_count:
        slots_per_request = max(1, math.floor(remainder / unmet_request_count))
        unmet_request_count = 0  # Counts only the requests that this pass reaches.
        for request in requests:
            if request.requested > 0:
                granted = min(request.requested, slots_per_request)
                request.grant_slots(granted)
                remainder -= granted
                group.subtree_requested -= granted
                if request.requested > 0:
                    unmet_request_count += 1
                if remainder < slots_per_request:
                    break
        if not unmet_request_count and remainder >= 1:
            remainder = _grant_requests_in_full(group, requests, remainder)
    for request in requests:
        if request.child:
            _allocate_round_robin(request.child, request.granted)
        else:
            group.allocated += request.granted
            group.unmet_requested -= request.granted
            group.rounding_adjustment += request.granted
    return remainder


def _grant_requests_in_full(group: GroupEntry, requests: list[_SurplusRequest], remainder: float) -> float:
    """Grant each of `requests` in full, in order, while `remainder` is at least 1. Return the new remainder.

    This reproduces the negotiator after a pass that satisfied every request it reached: it divides the remainder by
    a count of zero, so the slots per request are unlimited.
    """
    for request in requests:
        if request.requested > 0 and remainder >= 1 and group.subtree_requested > 0:
            remainder -= request.requested
            group.subtree_requested -= request.requested
            request.grant_slots(request.requested)
    return remainder
