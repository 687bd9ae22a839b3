"""The broker's own state."""

import os

from axiowl import __version__
from axiowl.model import Json, iso
from axiowl.outbox.lines import CREATES, DELIVERY, EVENTS
from axiowl.service.core import Core, Party


async def status(core: Core, party: Party) -> Json:
    root, tally, settings = core.root, core.outbox.tally, core.config.settings
    return {
        "broker_pid": os.getpid(),
        "version": __version__,
        "runtime_role": "local broker and remote node" if settings.remote_enabled else "local broker",
        "node_id": settings.node_id,
        "started_at": iso(core.started_at),
        "endpoint": core.endpoint,
        "state_root": root.path,
        "agents_registry": root.agents,
        "nodes_registry": root.nodes,
        "events_log": root.log(EVENTS),
        "delivery_log": root.log(DELIVERY),
        "create_log": root.log(CREATES),
        "paused": tally.paused,
        "counts": {
            "agents": len(core.registry.rows),
            "nodes": len(core.remote.nodes()),
            "connections": core.connections,
            "waiting": tally.total_messages,
            "waiting_bytes": tally.total_bytes,
            "held": tally.held,
            "uncertain": tally.uncertain,
        },
        "problems": core.problems(),
    }
