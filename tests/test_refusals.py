"""Each refusal has its code, exit status and hint, and queues nothing."""

SEND = ("send", "--to", "mailbox")


def test_every_refusal(home, puppets):
    puppets.set("one", title="twin")
    puppets.set("two", title="twin")
    puppets.set("sub", title="helper", problem="it takes no direct input")
    home.run("registry", "add-agent", "--name", "far", "--provider", "mailbox", "--session-id", "f", "--node", "front")
    with (home.root / "registry" / "agents.tsv").open("a") as registry:
        registry.write("odd\t\tnonesuch\tid-1\n")
    (home.project / "big").write_text("x" * 1_000_001)
    (home.project / "medium").write_text("x" * 600_000)
    (home.project / "huge").write_bytes(b"x" * 50_000_000)
    (home.project / "latin").write_bytes(b"one\ncaf\xe9")
    cases = [
        (2, "empty_target", "send", "--to", " ", "--body", "x"),
        (2, "empty_target", "send", "--body", "x"),
        (2, "empty_body", *SEND, "--body", ""),
        (2, "empty_body", *SEND, "--stdin"),
        (2, "empty_body", *SEND),
        (2, "body_too_large", *SEND, "--body-file", "big"),
        (2, "body_too_large", *SEND, "--body-file", "huge"),
        (2, "body_too_large", "send", "--to", "one", "--body-file", "medium"),
        (2, "bad_encoding", *SEND, "--body-file", "latin"),
        (2, "bad_encoding", *SEND, "--body", "caf\udce9"),
        (2, "bad_file", *SEND, "--body-file", "missing"),
        (2, "bad_request", *SEND, "--body", "x", "--stdin"),
        (2, "bad_request", *SEND, "--body", "x", "--expires", "soon"),
        (2, "bad_request", *SEND, "--nonesuch"),
        (2, "bad_request", "config", "set", "remote.enable", "true"),
        (2, "message_not_found", "status", "nonesuch"),
        (3, "target_not_found", "send", "--to", "mailbx", "--body", "x"),
        (3, "target_not_found", "send", "--to", "far", "--body", "x"),
        (3, "target_not_found", *SEND, "--to", "nobody", "--body", "x"),
        (3, "target_ambiguous", "send", "--to", "twin", "--body", "x"),
        (3, "target_not_sendable", "send", "--to", "helper", "--body", "x"),
        (3, "sender_unresolved", *SEND, "--body", "x", "--from", "nobody"),
        (3, "unknown_provider", "send", "--to", "odd", "--body", "x"),
        (3, "unknown_provider", "create", "--provider", "nonesuch", "--name", "n"),
        (3, "remote_disabled", "send", "--to", "far@front", "--body", "x"),
        (3, "unsupported", *SEND, "--body", "x", "--method", "nonesuch"),
        (3, "unsupported", "rename", "one", "new"),
        (2, "bad_request", "rename", "mailbox", "other"),
        (2, "bad_request", *SEND, "--body", "x", "--timeout", "5s"),
        (2, "name_taken", "create", "--provider", "mailbox", "--name", "AxiOwl"),
        (2, "bad_request", "--home", ".", "status"),
        (2, "not_a_mailbox", "inbox", "--as", "one"),
        (2, "name_taken", "create", "--provider", "mailbox", "--name", "TWIN"),
    ]
    errors = {}
    for status, code, *words in cases:
        errors[code] = errors.get(code, error := home.json(*words, status=status)["error"])
        assert (error["code"], bool(error["message"]), bool(error["hint"])) == (code, True, True), words
    assert home.json("status")["counts"]["waiting"] == 0
    assert "1,000,000" in errors["body_too_large"]["message"]
    assert "line 2" in errors["bad_encoding"]["message"]
    assert errors["target_not_found"]["near"] == ["mailbox"]
    assert {each["provider_session_id"] for each in errors["target_ambiguous"]["candidates"]} == {"one", "two"}
    plain = home.run("send", "--to", "far", "--body", "x", status=3)
    assert plain.stdout == "" and "target_not_found" in plain.stderr and "far@front" in plain.stderr


def test_a_full_backlog_refuses_mail_but_not_notices(home):
    home.run("config", "set", "backlog.messages", "2")
    home.run("create", "--provider", "mailbox", "--name", "worker")
    home.send("mailbox", "one")
    home.send("mailbox", "two")
    assert (
        home.json("send", "--to", "worker", "--to", "mailbox", "--body", "x", status=6)["error"]["code"] == "queue_full"
    )
    assert home.lines("inbox", "--as", "worker") == []
    home.reaches(home.send("worker", "x", "--expires", "0.1"), "expired")
    assert [mail["from"] for mail in home.lines("inbox")] == ["mailbox", "mailbox", "axiowl"]
    home.run("config", "set", "backlog.bytes", "10")
    home.send("mailbox", "x" * 10)
    home.run(*SEND, "--body", "x", status=6)
    home.run("config", "set", "backlog.total_bytes", "15")
    home.run("send", "--to", "worker", "--body", "x" * 6, status=6)
