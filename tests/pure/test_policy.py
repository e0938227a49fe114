"""The scheduler's decisions, with no device and no clock."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from clsched.fairness import FairQueue, Flow
from clsched.queue.admission import Booking, State
from clsched.queue.policy import Lane, Order, Policy, Step

CAPACITY, BUDGET, MAX_STEPS = 160, 10, 3

OFFERED = [lane for lane in Lane if lane is not Lane.OVERTAKING]


def policy():
    return Policy(CAPACITY, dict.fromkeys(Lane, BUDGET), MAX_STEPS)


def booking(need=0, client="a", keeps=0, quick=False, priority="normal"):
    return Booking(Flow(priority, "", client), need, keeps, quick)


def orders(policy):
    return [policy.orders.popleft() for _ in range(len(policy.orders))]


def finish(policy, booking):
    policy.end(booking)
    assert orders(policy) == [(Order.RETIRE, booking)]
    policy.memory.keep(booking, booking.keeps)
    policy.release(booking)


class Machine(RuleBasedStateMachine):
    """Plays the worker, and keeps its own account of the memory."""

    def __init__(self):
        super().__init__()
        self.policy, self.lanes, self.admissions = policy(), {}, 0
        self.bookings, self.endings, self.succeeded = [], Counter(), set()
        self.holding, self.in_flight, self.residents, self.deleted = [], [], [], []
        self.pins, self.rests = [], 0

    def obey(self):
        while self.policy.orders:
            order, subject = self.policy.orders.popleft()
            if order is Order.ADMIT:
                self.holding.append(subject)
                self.admissions += 1
            elif order is Order.START:
                assert subject.booking in self.holding
                self.in_flight.append(subject)
            elif order is Order.REST:
                self.rests += 1
            else:
                assert all(step.booking is not subject for step in self.in_flight)
                assert order is Order.RETIRE or subject not in self.holding
                self.endings[subject] += 1
                kept = subject.keeps * (subject in self.succeeded)
                self.holding = [other for other in self.holding if other is not subject]
                self.residents += [kept] * bool(kept)
                if kept:
                    self.policy.memory.keep(subject, kept)
                while any(owner is subject for owner, _ in self.pins):
                    self.policy.unpinned(self.pins.pop([owner for owner, _ in self.pins].index(subject))[1])
                self.policy.release(subject)

    @rule(
        flow=st.builds(Flow, *map(st.sampled_from, (["high", "normal", "low"], "tu", "ab", [1, 3]))),
        need=st.integers(0, 20) | st.integers(0, 170),
        keeps=st.booleans(),
        quick=st.booleans(),
    )
    def submit(self, flow, need, keeps, quick):
        self.bookings.append(Booking(flow, need, need // 2 * keeps, quick))
        self.policy.submit(self.bookings[-1])
        self.obey()

    @precondition(lambda self: self.holding)
    @rule(data=st.data(), lane=st.sampled_from(OFFERED), cost=st.integers(1, 12), count=st.integers(1, 5))
    def offer(self, data, lane, cost, count):
        owner = data.draw(st.sampled_from(self.holding))
        if self.lanes.setdefault(owner, lane) is not lane and Lane.COMPUTE in (lane, self.lanes[owner]):
            return  # A job's kernels never run beside its own transfers.
        for _ in range(count):
            self.policy.offer(Step(owner, lane, cost))
        self.obey()

    @precondition(lambda self: self.holding)
    @rule(data=st.data(), nbytes=st.sampled_from([5, 20, 50, 120]))
    def pin(self, data, nbytes):
        if self.policy.memory.pin(nbytes):
            self.pins.append((data.draw(st.sampled_from(self.holding)), nbytes))

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        self.policy.unpinned(self.pins.pop()[1])
        self.obey()

    @precondition(lambda self: self.in_flight)
    @rule(data=st.data(), fails=st.booleans())
    def complete(self, data, fails):
        step = data.draw(st.sampled_from(self.in_flight))
        if fails:
            self.policy.end(step.booking)
        self.in_flight.remove(step)
        self.policy.step_ended(step)
        self.obey()

    @precondition(lambda self: self.rests)
    @rule()
    def rested(self):
        self.rests -= 1
        self.policy.rested()
        self.obey()

    @precondition(lambda self: self.bookings)
    @rule(data=st.data(), succeeds=st.booleans())
    def end(self, data, succeeds):
        chosen = data.draw(st.sampled_from(self.bookings))
        if succeeds and chosen.state is State.RUNNING:
            self.succeeded.add(chosen)
        self.policy.end(chosen)
        self.obey()

    @precondition(lambda self: self.residents)
    @rule()
    def delete(self):
        self.deleted.append(self.residents.pop())
        self.policy.memory.deleted += self.deleted[-1]

    @precondition(lambda self: self.deleted)
    @rule()
    def free(self):
        self.policy.freed(self.deleted.pop())
        self.obey()

    @invariant()
    def memory_is_conserved(self):
        memory = self.policy.memory
        assert memory.pinned == sum(nbytes for _, nbytes in self.pins)
        assert memory.reserved == sum(holder.need for holder in self.holding) + memory.pinned
        assert (memory.resident, memory.deleted) == (sum(self.residents + self.deleted), sum(self.deleted))
        assert memory.reserved + memory.resident <= CAPACITY

    @invariant()
    def work_in_flight_is_bounded(self):
        for lane in Lane:
            costs = [step.cost for step in self.in_flight if step.lane is lane]
            assert len(costs) <= MAX_STEPS
            assert sum(costs[:-1]) < BUDGET

    @invariant()
    def a_job_waits_only_while_another_runs(self):
        stuck = self.policy.memory.stuck and self.deleted
        assert self.holding or stuck or all(other.state is State.ENDED for other in self.bookings)

    @invariant()
    def kernels_wait_only_for_other_kernels_or_for_a_rest(self):
        running = any(step.lane in (Lane.COMPUTE, Lane.OVERTAKING) for step in self.in_flight)
        assert running or self.rests or not self.policy.lanes[Lane.COMPUTE].backlog

    @invariant()
    def a_jobs_kernels_are_on_one_queue(self):
        kernels = {(step.booking, step.lane) for step in self.in_flight if step.lane in (Lane.COMPUTE, Lane.OVERTAKING)}
        assert len(kernels) == len({owner for owner, _ in kernels})

    @invariant()
    def an_urgent_job_that_fits_waits_only_for_other_urgent_jobs(self):
        free = CAPACITY - self.policy.memory.resident - self.policy.memory.reserved
        waiting = [each for each in self.bookings if each.state is State.WAITING and each.flow.priority == "high"]
        # After 32 admissions, another priority may be overdue.
        if waiting and waiting[0].need <= free and self.admissions < 32:
            assert any(each.backlog_key == waiting[0].backlog_key for each in self.holding) or any(
                each.need > free for each in waiting
            )

    def teardown(self):
        while self.in_flight or self.holding or self.policy.memory.stuck:
            if stuck := self.policy.memory.stuck:
                self.policy.waited_in_vain(stuck)
            elif self.in_flight:
                self.policy.step_ended(self.in_flight.pop())
            else:
                self.policy.end(self.holding[0])
            self.obey()
        assert [self.endings[other] for other in self.bookings] == [1] * len(self.bookings)
        assert self.policy.memory.reserved == 0


TestRandomFacts = Machine.TestCase
TestRandomFacts.settings = settings(max_examples=150, stateful_step_count=60)


def test_a_job_waits_for_running_jobs_but_not_for_resident_tensors():
    p, keeper, waiter, late, hopeless = policy(), booking(120, keeps=60), booking(90), booking(101), booking(161)
    for each in (keeper, waiter, late, hopeless):
        p.submit(each)
    assert orders(p) == [(Order.ADMIT, keeper), (Order.REFUSE, hopeless)]
    finish(p, keeper)
    assert orders(p) == [(Order.ADMIT, waiter), (Order.REFUSE, late)]


def test_smaller_jobs_never_starve_the_oldest_waiter():
    p, first, large, small, quick = (
        policy(),
        booking(60),
        booking(140, "b"),
        booking(30, "c"),
        booking(5, "d", quick=True),
    )
    for each in (first, large, small, quick):
        p.submit(each)
    assert orders(p) == [(Order.ADMIT, first), (Order.ADMIT, quick)]
    finish(p, first)
    assert orders(p) == [(Order.ADMIT, large)]


def test_slow_jobs_leave_room_for_quick_ones():
    p, slow, quick = policy(), [booking(40, client) for client in "abcd"], booking(10, "e", quick=True)
    for each in (*slow, quick):
        p.submit(each)
    assert [subject for _, subject in orders(p)] == [*slow[:3], quick]


def admitted(policy, *bookings):
    for each in bookings:
        policy.submit(each)
    return [subject for order, subject in orders(policy) if order is Order.ADMIT]


def test_the_example_in_admissions_docstring():
    jobs = [(60, "low"), (120, "normal"), (20, "low"), (30, "low"), (30, "normal"), (15, "high")]
    bookings = [booking(need, str(n), priority=priority) for n, (need, priority) in enumerate(jobs)]
    assert admitted(policy(), *bookings) == [bookings[n] for n in (0, 2, 4, 5)]


def test_readers_cannot_keep_a_block_pinned_for_ever():
    p, reader, large = policy(), booking(5, quick=True), booking(100, "b")
    assert admitted(p, reader) == [reader]
    assert (p.memory.pin(120), p.memory.pin(0), p.memory.pin(30)) == (True, True, False)
    assert admitted(p, large) == []
    assert not p.memory.pin(0), "the block gets no more users"
    p.unpinned(120)
    assert orders(p) == [(Order.ADMIT, large)]


def test_freed_memory_goes_to_the_highest_priority():
    p, hog = policy(), booking(160)
    waiters = [booking(100, priority, priority=priority) for priority in ("low", "normal", "high")]
    assert admitted(p, hog, *waiters) == [hog]
    for ending, following in zip([hog, *waiters[::-1]], waiters[::-1], strict=False):
        finish(p, ending)
        assert orders(p) == [(Order.ADMIT, following)]


def test_a_full_device_runs_jobs_side_by_side():
    p, filler = policy(), booking(152, keeps=152)
    admitted(p, filler)
    finish(p, filler)
    jobs = [
        booking(2, client, priority=priority) for client, priority in zip("abcd", ["low", "normal"] * 2, strict=True)
    ]
    assert admitted(p, *jobs) == jobs


def test_urgent_jobs_pass_a_large_one_for_as_long_as_a_stalled_one_holds_it_up():
    p, stalled, large = policy(), booking(50, priority="low"), booking(150, "b", priority="low")
    assert admitted(p, stalled, large) == [stalled]
    for _ in range(100):
        urgent = booking(50, "c", priority="high")
        assert admitted(p, urgent) == [urgent]
        finish(p, urgent)


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("priority", ["high", "normal"])
def test_overlapping_jobs_of_a_higher_priority_do_not_starve_a_large_one(priority, quick):
    p, large, running = policy(), booking(155, "b", priority="low"), []
    running += admitted(p, booking(30, priority=priority, quick=quick), large)
    for _ in range(40):
        running += admitted(p, booking(30, priority=priority, quick=quick))
        if large not in running:
            finish(p, running.pop(0))
            running += admitted(p)
    assert large in running


def backlogged(*lights):
    """A policy with a full compute queue, and the steps of the backlog that fills it. The first two are in flight."""
    p, bulk = policy(), booking()
    admitted(p, bulk, *lights)
    for step in (steps := [Step(bulk, Lane.COMPUTE, 5) for _ in range(8)]):
        p.offer(step)
    for step in steps[:2]:
        p.step_ended(step)
    assert [step for _, step in orders(p)] == steps[:4]
    return p, steps[2:]


def test_a_flow_that_is_owed_service_overtakes_a_full_compute_queue_and_the_others_yield():
    p, steps = backlogged(light := booking(client="b"))
    p.offer(short := Step(light, Lane.COMPUTE, 3))
    assert orders(p) == [(Order.START, short)]
    assert short.lane is Lane.OVERTAKING
    for step in steps[0], short, steps[1]:
        p.step_ended(step)
    assert orders(p) == [(Order.REST, 6)]
    p.rested()
    assert orders(p) == [(Order.START, steps[2])]
    p.step_ended(steps[2])
    assert orders(p) == [(Order.START, steps[3])], "there was nothing more to rest for"


def test_nobody_rests_for_a_flow_that_fills_the_lane():
    p, steps = backlogged(light := booking(client="b"))
    p.offer(long := Step(light, Lane.COMPUTE, BUDGET))
    for step in long, *steps[:2]:
        p.step_ended(step)
    assert [order for order, _ in orders(p)] == [Order.START] * 2


def test_nobody_rests_if_no_step_waits():
    p, steps = backlogged(light := booking(client="b"))
    for step in steps[:4]:
        p.step_ended(step)
    p.offer(short := Step(light, Lane.COMPUTE, 3))
    for step in short, *steps[4:]:
        p.step_ended(step)
    assert short.owed
    assert orders(p) == [(Order.START, step) for step in (*steps[2:], short)]


def test_the_backlog_waits_for_the_last_of_two_rests():
    p, steps = backlogged(*(lights := [booking(client=name) for name in "bc"]))
    p.step_ended(steps[0])
    assert orders(p) == [(Order.START, steps[2])]
    for light, step in zip(lights, steps[1:], strict=False):
        p.offer(short := Step(light, Lane.COMPUTE, 1))
        p.step_ended(short)
        p.step_ended(step)
        assert [order for order, _ in orders(p)] == [Order.START, Order.REST]
    p.rested()
    assert orders(p) == []
    p.rested()
    assert orders(p) == [(Order.START, steps[3])]


def test_owed_steps_run_during_a_rest_and_never_lengthen_it():
    p, steps = backlogged(*(lights := [booking(client=name) for name in "bcde"]))
    for pair in lights[:2], lights[2:]:
        for short in (shorts := [Step(light, Lane.COMPUTE, 1) for light in pair]):
            p.offer(short)
        for short in shorts:
            p.step_ended(short)
        assert orders(p) == [(Order.START, short) for short in shorts]
        if steps[0].booking.steps_in_flight:
            p.step_ended(steps[0])
            p.step_ended(steps[1])
            assert orders(p) == [(Order.REST, 4)]
    p.rested()
    assert orders(p) == [(Order.START, steps[2])]


@pytest.mark.parametrize(("priority", "later_steps", "alone"), [("normal", 0, 12), ("normal", 5, 1), ("low", 0, 0)])
def test_the_others_stop_yielding_when_that_flow_stays_away_or_has_caught_up(priority, later_steps, alone):
    p, bulk, light = policy(), booking(), booking(client="b", priority=priority)
    admitted(p, bulk, light)
    for _ in range(30):
        p.offer(Step(bulk, Lane.COMPUTE, 5))
    running = [step for _, step in orders(p)]
    p.step_ended(running.pop(0))
    for _ in range(1 + later_steps):
        p.offer(Step(light, Lane.COMPUTE, 5))
    company = []
    for _ in range(20):
        while p.orders:
            order, step = p.orders.popleft()
            if order is Order.REST:
                p.rested()
                continue
            company += [len(running)] * (step.booking is bulk)
            running.append(step)
        p.step_ended(running.pop(0))
    assert company[1:].count(0) == alone
    assert company[-1] == 1


def test_a_cancelled_job_is_waited_out_and_starts_nothing_more():
    p, job = policy(), booking(10)
    p.submit(job)
    steps = [Step(job, Lane.COMPUTE, BUDGET) for _ in range(3)]
    for step in steps:
        p.offer(step)
    p.end(job)
    assert orders(p) == [(Order.ADMIT, job), (Order.START, steps[0])]
    p.step_ended(steps[0])
    assert orders(p) == [(Order.RETIRE, job)]


def shares(backlogs, pops):
    queue, served = FairQueue(credit=0), Counter()
    for flow, (count, cost) in backlogs.items():
        for _ in range(count):
            queue.push(Flow(*flow), flow, cost)
    for _ in range(pops):
        flow = queue.pop()
        served[flow] += backlogs[flow][1]
    return [served[flow] for flow in backlogs]


def test_priorities_share_by_weight_and_low_is_not_starved():
    assert shares({(priority, "", "a"): (2000, 1) for priority in ("high", "normal", "low")}, 2 * 273) == [512, 32, 2]


def test_clients_share_by_cost_however_much_they_queue():
    assert shares({("normal", "", "a"): (5000, 1), ("normal", "", "b"): (100, 10)}, 550) == [500, 500]


def test_tenants_share_before_their_clients_do():
    assert shares({("normal", *names): (100, 1) for names in ("ta", "ua", "ub", "uc")}, 60) == [30, 10, 10, 10]


def test_a_client_that_waits_for_each_answer_catches_up():
    queue, served, away = FairQueue(credit=20), Counter(), 0
    for _ in range(1000):
        queue.push(Flow("normal", "", "deep"), "deep", 1)
    for _ in range(600):
        if away == 0:
            for last in (False,) * 9 + (True,):
                queue.push(Flow("normal", "", "shallow"), "last" if last else "shallow", 1)
        item = queue.pop()
        served[item == "deep"] += 1
        away = 6 if item == "last" else away - 1
    assert abs(served[True] - served[False]) < 30


def test_a_booking_that_needs_no_memory_passes_its_flows_waiters():
    p, hog, waiter, relay = policy(), booking(150), booking(20, quick=True), booking(0, quick=True)
    for each in (hog, waiter, relay):
        p.submit(each)
    assert orders(p) == [(Order.ADMIT, hog), (Order.ADMIT, relay)]


@pytest.mark.parametrize("weight", [1, 3, 10_000])
def test_tenants_share_a_queue_by_their_weights_however_many_clients_they_have(weight):
    queue = FairQueue(credit=80)
    for n in range(5000):
        queue.push(Flow("normal", "light", str(n % 5)), "light", 10)
        queue.push(Flow("normal", "heavy", "a", weight), "heavy", 10)
    assert [queue.pop() for _ in range(4000)].count("light") == pytest.approx(4000 / (1 + weight), abs=2)


@pytest.mark.parametrize(("weight", "clients", "running"), [(3, 1, 12), (1, 5, 20), (3, 2, 24), (10_000, 1, 64)])
def test_tenants_run_as_many_jobs_at_once_as_their_weights_say(weight, clients, running):
    scheduler = Policy(1000, dict.fromkeys(Lane, 100), MAX_STEPS)
    for n in range(100):
        scheduler.submit(Booking(Flow("normal", "light", str(n % clients)), 1, 0, False))
    for _ in range(100):
        scheduler.submit(Booking(Flow("normal", "heavy", "a", weight), 1, 0, False))
    assert Counter(each.flow.tenant for _, each in orders(scheduler)) == {"light": 4 * clients, "heavy": running}


@pytest.mark.parametrize(("capacity", "budget"), [(160, 100), (1000, 10)])
def test_a_heavy_tenant_runs_more_jobs_only_while_they_hold_little(capacity, budget):
    scheduler = Policy(capacity, dict.fromkeys(Lane, budget), MAX_STEPS)
    for tenant, weight in ("light", 1), ("heavy", 100):
        for _ in range(50):
            scheduler.submit(Booking(Flow("normal", tenant, "a", weight), 4, 0, False))
    assert Counter(each.flow.tenant for _, each in orders(scheduler)) == {"light": 4, "heavy": 6}
    scheduler.submit(newcomer := booking(100))
    assert orders(scheduler) == [(Order.ADMIT, newcomer)]


def test_tenants_that_wait_for_memory_get_it_by_their_weights():
    scheduler, admitted = policy(), []
    for n in range(200):
        scheduler.submit(Booking(Flow("normal", "light", str(n % 5)), 100, 0, False))
    for _ in range(40):
        scheduler.submit(Booking(Flow("normal", "heavy", "a", 3), 100, 0, False))
    ((_, running),) = orders(scheduler)
    while len(admitted) < 48:
        finish(scheduler, running)
        ((_, running),) = orders(scheduler)
        admitted.append(running.flow.tenant)
    assert admitted.count("light") in (11, 12, 13)
