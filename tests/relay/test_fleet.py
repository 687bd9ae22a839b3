"""Fleets on real NATS servers: a cluster on the shipped config, what it forbids, and what can go wrong in joining."""

import asyncio
import base64
import contextlib
import json
import os
import time

import nkeys
import pytest

import axiowl
from tests.rig import soak
from tests.rig.home import Home, until
from tests.rig.nats import Cluster, Server
from tests.rig.sshd import free_port, open_gate

pytestmark = pytest.mark.needs("nats-server", "openssl")
NODES = ["ant", "bee", "cat", "dog", "eel"]


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(NODES)) as made:
        yield made


def test_five_brokers_ask_each_other_while_the_leader_and_a_broker_die(cluster):
    rounds = 25
    with contextlib.ExitStack() as stack:
        homes = {node: stack.enter_context(Home()) for node in NODES}
        for node, home in homes.items():
            home.run("create", "--provider", "mailbox", "--name", "desk")
            home.run("registry", "expose", "desk")
            cluster.join(home, node)
        listed = {(row["display_name"], row["node_id"]) for row in homes["ant"].lines("list", "agents")}
        assert listed == {("mailbox", "local"), ("desk", "local"), *(("desk", node) for node in NODES[1:])}
        stream = cluster.api("STREAM.INFO.AXIOWL")
        assert stream["config"]["num_replicas"] == 3
        heard = {node: [] for node in NODES}

        async def answer(node, owl):
            while len(heard[node]) < rounds * 4:
                # A read that the kill cuts short may rightly be given out again. So peek: the reply takes it away.
                for mail in await owl.inbox("desk", wait=1, peek=True):
                    heard[node].append((mail.from_node, mail.body))
                    await owl.reply(mail, f"{node} heard {mail.body}")

        async def ask(node, owl):
            others, asked = [other for other in NODES if other != node], []
            for number in range(rounds):
                asked += [(other, number, await owl.send(f"desk@{other}", str(number))) for other in others]
                if (node, number) == ("ant", rounds // 2):
                    cluster.servers[stream["cluster"]["leader"]].close()
                    soak.killer(homes["cat"])()
            answers = await owl.wait([receipt.message_id for _, _, receipt in asked], timeout=150)
            assert [each.reply and each.reply.body for each in answers] == [f"{o} heard {n}" for o, n, _ in asked]

        async def everyone():
            async with contextlib.AsyncExitStack() as clients, asyncio.TaskGroup() as group:
                for node, home in homes.items():
                    owl = await clients.enter_async_context(axiowl.AsyncClient(home.root))
                    group.create_task(answer(node, owl))
                    group.create_task(ask(node, owl))

        asyncio.run(everyone())
        for node, home in homes.items():
            assert home.lines("inbox", "--as", "desk") == home.lines("inbox") == []
            for other in set(NODES) - {node}:
                assert [body for sender, body in heard[node] if sender == other] == list(map(str, range(rounds)))


def test_the_shipped_config_keeps_nodes_apart_and_the_stream_keeps_mail(cluster, home, other_home):
    ant, bee = home, other_home
    bee.run("registry", "expose", "mailbox")
    cluster.join(bee, "bee")
    open_gate(ant, "ant")

    def refusal(*flags):
        return ant.json("node", "join", cluster.urls, *flags, status=4)["error"]["code"]

    cluster.admin.run("fleet", "keys", ant.path / "other", "ant")
    assert refusal("--id", "ant", "--ca", cluster.ca) == "login_failed"
    assert refusal("--id", "ant", "--ca", cluster.ca, "--nkey", ant.path / "other" / "ant.nk") == "login_failed"
    assert refusal("--id", "bee", "--ca", cluster.ca, "--nkey", cluster.folder / "ant.nk") == "not_permitted"
    assert refusal("--id", "ant", "--nkey", cluster.folder / "ant.nk") == "tls_failed"
    cluster.join(ant, "ant")

    # Mail for a node that is off waits in the stream, where its time runs.
    bee.run("broker", "stop")
    kept, late = ant.send("mailbox@bee", "kept"), ant.send("mailbox@bee", "late", "--expires", "2")
    expired_at = time.time() + 2
    until(
        lambda: (
            cluster.api("CONSUMER.INFO.AXIOWL.bee")["num_pending"]
            or cluster.api("STREAM.INFO.AXIOWL")["state"]["messages"] > 1
        )
    )
    ant.run("broker", "stop")

    async def as_cat():
        denied = asyncio.Queue()
        async with cluster.client("cat.nk", inbox_prefix="_INBOX_cat", error_cb=denied.put) as cat:
            api = [
                "CONSUMER.MSG.NEXT.AXIOWL.bee",
                "STREAM.MSG.GET.AXIOWL",
                "STREAM.PURGE.AXIOWL",
                "STREAM.UPDATE.AXIOWL",
            ]
            api += ["CONSUMER.CREATE.AXIOWL.cat.axiowl.mail.bee.*", "CONSUMER.DURABLE.CREATE.AXIOWL.cat"]
            theirs = ["axiowl.mail.bee.ant", "axiowl.live.bee.ant", "$KV.axiowl.bee", "$JS.ACK.AXIOWL.bee.1.1.1.1.0"]
            for subject in (*theirs, *(f"$JS.API.{each}" for each in api)):
                await cat.publish(subject, b"{}")
                assert "permissions violation" in str(await asyncio.wait_for(denied.get(), 30)), subject
            for subject in ("axiowl.mail.bee.*", "axiowl.live.bee.*", "axiowl.>", "_INBOX_bee.>", ">"):
                await cat.subscribe(subject)
                assert "permissions violation" in str(await asyncio.wait_for(denied.get(), 30)), subject

            # Its own consumer cannot be given another's filter, nor pass its own packet off as another's.
            create = "$JS.API.CONSUMER.CREATE.AXIOWL.cat.axiowl.mail.cat.*"
            config = {"durable_name": "cat", "ack_policy": "explicit", "filter_subject": "axiowl.mail.dog.*"}
            assert (
                b"error"
                in (
                    await cat.request(create, json.dumps({"stream_name": "AXIOWL", "config": config}).encode(), 30)
                ).data
            )
            config["filter_subject"] = "axiowl.mail.cat.*"
            assert (
                b"error"
                not in (
                    await cat.request(create, json.dumps({"stream_name": "AXIOWL", "config": config}).encode(), 30)
                ).data
            )
            await cat.request("axiowl.mail.cat.cat", packet(body="forged"), 30)
            await cat.publish("$JS.API.CONSUMER.MSG.NEXT.AXIOWL.cat", b"1", reply="axiowl.mail.bee.ant")
            await cat.request("axiowl.mail.bee.cat", b"not a packet", 30)

    asyncio.run(as_cat())
    until(lambda: cluster.api("CONSUMER.INFO.AXIOWL.cat")["delivered"]["consumer_seq"] and time.time() > expired_at)
    assert [each.message_id for each in soak.drain(bee, "mailbox", 1)] == [kept]
    until(lambda: not (info := cluster.api("CONSUMER.INFO.AXIOWL.bee"))["num_pending"] + info["num_ack_pending"])
    assert bee.lines("inbox") == []
    ant.reaches(late, "expired")
    ant.reaches(kept, "seen")

    # The origin keeps what the far broker has not confirmed, so a stream that loses it loses nothing.
    bee.run("broker", "stop")
    lost = ant.send("mailbox@bee", "lost by the stream")
    until(lambda: "is off" in ant.json("status", lost)["reason"])
    assert cluster.api("STREAM.PURGE.AXIOWL")["purged"]
    assert [each.message_id for each in soak.drain(bee, "mailbox", 1)] == [lost]

    # What the broker cannot commit, it does not acknowledge to the stream.
    settings = (bee.root / "config.toml").read_text()
    (bee.root / "config.toml").write_text("not toml")
    stuck = ant.send("mailbox@bee", "stuck")
    until(lambda: "bad_file" in ant.json("status", stuck)["reason"])
    assert cluster.api("CONSUMER.INFO.AXIOWL.bee")["num_ack_pending"]
    (bee.root / "config.toml").write_text(settings)
    assert [each.message_id for each in soak.drain(bee, "mailbox", 1)] == [stuck]

    assert bee.json("node", "leave")["problem"] is None and bee.lines("list", "nodes") == []
    until(lambda: "left the fleet" in ant.json("list", "nodes")["reason"])
    assert {row["node_id"] for row in ant.lines("list", "agents")} == {"local"}


def packet(body):
    mail = {"type": "mail", "id": "00000000-0000-7000-8000-000000000000", "provider": "mailbox", "session": "mailbox"}
    mail |= {"from_name": "mailbox", "from_provider": "mailbox", "from_session": "mailbox", "body": body}
    return b'{"type":"packet","protocol":1}\n' + json.dumps(mail).encode() + b"\n"


def test_joining_says_what_is_wrong(home, other_home):
    def refusal(url, *flags, who=home, status=4):
        return who.json("node", "join", url, "--id", "ant", *flags, status=status)["error"]

    with contextlib.closing(Server(home.path)) as plain:
        assert refusal(plain.url, status=3)["code"] == "remote_disabled"
        open_gate(home, "ant")
        assert refusal(plain.url)["code"] == "no_jetstream"
        assert refusal(plain.url.replace("nats:", "tls:"))["code"] == "tls_failed"
    assert refusal(f"nats://127.0.0.1:{free_port()}")["code"] == "node_unreachable"
    assert "hunter2" not in str(refusal("nats://me:hunter2@127.0.0.1", status=2))
    assert refusal(plain.url, "--nkey", home.root / "config.toml")["code"] == "login_failed"
    assert not (home.root / "registry" / "fleet.json").exists()

    # Without the extra, only fleets are missing.
    (other_home.path / "nats.py").write_text("raise ModuleNotFoundError('nats')")
    other_home.env["PYTHONPATH"] = str(other_home.path)
    open_gate(other_home, "bee")
    assert "axiowl[nats]" in refusal(plain.url, who=other_home, status=3)["hint"]
    other_home.reaches(other_home.send("mailbox", "still works"), "accepted_by_provider")
    assert other_home.lines("list", "nodes") == []
    other_home.run("broker", "stop")
    del other_home.env["PYTHONPATH"]

    # A credentials file, on a server that an operator's keys govern. A name in use is not given out twice.
    with contextlib.closing(Server(home.path, "-c", operator_config(home.path))) as server:
        home.run("node", "join", server.url, "--id", "ant", "--creds", home.path / "user.creds")
        assert (
            refusal(server.url, "--creds", home.path / "user.creds", who=other_home, status=2)["code"] == "name_taken"
        )
    until(lambda: "cannot be used" in "".join(home.json("status")["problems"]))
    assert "not told" in home.json("node", "leave")["problem"]


def operator_config(folder):
    """What `nsc` would make: an operator, a system account, an account with JetStream, and one user's credentials."""

    def key(prefix):
        seed = nkeys.encode_seed(os.urandom(32), prefix)
        return seed, nkeys.from_seed(bytearray(seed))

    def token(issuer, subject, **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
        return (signed + b"." + encoded(issuer.sign(signed))).decode()

    (_, operator), (seed, user) = key(nkeys.PREFIX_BYTE_OPERATOR), key(nkeys.PREFIX_BYTE_USER)
    (_, system), (_, account) = key(nkeys.PREFIX_BYTE_ACCOUNT), key(nkeys.PREFIX_BYTE_ACCOUNT)
    free = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = free | dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        system.public_key.decode(): token(operator, system, type="account"),
        account.public_key.decode(): token(operator, account, type="account", limits=limits),
    }
    config = {"operator": token(operator, operator, type="operator"), "system_account": system.public_key.decode()}
    config |= {"resolver": "MEMORY", "resolver_preload": accounts, "jetstream": {"store_dir": str(folder / "nats")}}
    (folder / "operator.conf").write_text("\n".join(f"{name}: {json.dumps(value)}" for name, value in config.items()))
    blocks = {"NATS USER JWT": token(account, user, type="user", **free), "USER NKEY SEED": seed.decode()}
    text = "".join(f"-----BEGIN {name}-----\n{value}\n------END {name}------\n\n" for name, value in blocks.items())
    (folder / "user.creds").write_text(text)
    return folder / "operator.conf"
