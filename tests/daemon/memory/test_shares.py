"""The one rule by which every shared limit is divided."""

import random

import pytest

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.memory.shares import Charge, Scope, Shares

QUIET = Client(0, 9999)


def fill(shares, client, interactive=False, step=1):
    while shares.full_scope(client, step, interactive) is None:
        shares.add(client, step, interactive)
    return shares.held(client)


@pytest.mark.parametrize("capacity", [8, 16, 256, 1 << 20])
@pytest.mark.parametrize("interactive", [False, True])
def test_one_process_may_take_most_but_not_all(capacity, interactive):
    shares, greedy = Shares(capacity), Client(0, 1)
    assert 0.75 * capacity <= fill(shares, greedy, interactive, max(1, capacity // 256)) < capacity
    assert shares.room(QUIET) and shares.room(QUIET, interactive=True)


@pytest.mark.parametrize("interactive", [False, True])
@pytest.mark.parametrize("same_user", [False, True])
def test_ten_greedy_processes_leave_room_for_a_quiet_one(interactive, same_user):
    shares = Shares(256)
    for pid in range(1, 11):
        assert fill(shares, Client(0 if same_user else pid, pid), interactive)
    assert shares.room(QUIET) and shares.room(QUIET, interactive=True)


@pytest.mark.parametrize("interactive", [False, True])
def test_no_number_of_one_users_processes_shuts_out_another_user(interactive):
    shares = Shares(256)
    for pid in range(1000):
        fill(shares, Client(7, pid), interactive)
    assert shares.full_scope(Client(7, 1000), 1, interactive) is Scope.USER
    assert shares.room(QUIET) and shares.room(QUIET, interactive=True)


def test_no_amount_of_other_work_shuts_out_interactive_work():
    shares = Shares(256)
    for number in range(1000):
        fill(shares, Client(number, number))
    assert shares.full_scope(QUIET, 1) is Scope.DAEMON
    assert shares.room(QUIET, interactive=True)
    assert shares.room(Client(0, 0), interactive=True), "nor does an app's own backlog"


def test_a_process_has_a_cap_of_its_own():
    shares, client = Shares(256, per_process=128), Client(0, 1)
    assert fill(shares, client) == 128
    assert shares.full_scope(client, 1, interactive=True) is Scope.PROCESS


def test_charges_stay_within_every_limit_and_give_all_back():
    rng = random.Random(1)
    limits = (Shares(10_000), Shares(6000))
    clients = [Client(uid, pid) for uid in range(3) for pid in range(4)]
    charges = [
        Charge(limits[: rng.randint(1, 2)], rng.choice(clients), rng.random() < 0.3) for _ in range(60)
    ]
    for _ in range(5000):
        charge, size = rng.choice(charges), rng.randrange(600)
        assert (size <= charge.size + charge.room) == charge.try_resize(size)
        if rng.random() < 0.1:
            charge.transfer(rng.choice(clients), rng.random() < 0.3)
        assert all(shares.used <= shares.capacity for shares in limits)
        assert limits[0].used == sum(charge.size for charge in charges) == sum(map(limits[0].held, clients))
    for charge in charges:
        charge.resize(0)
    assert all(vars(shares) == vars(Shares(shares.capacity)) for shares in limits)
