// Copilot runs one copy of this for each session. Standard output carries Copilot's RPC: never print.
// It joins with no tools or hooks, since those raise a permission prompt that blocks the join.
import { joinSession } from "@github/copilot-sdk/extension";
import { randomUUID } from "node:crypto";
import fs from "node:fs";
import net from "node:net";
import path from "node:path";

const MESSAGES_KEPT = 1000;
const SETTLE_MS = 300;
const SUCCESSOR_MS = 5000;

const session = await joinSession();
const instance = randomUUID();
const startedAt = Date.now();
const handed = new Map(); // AxiOwl's message id -> a promise of Copilot's
const logged = new Set(); // Copilot's ids of relayed messages that have started a turn
const isBusy = async () => (await session.rpc.metadata.isProcessing()).processing;

async function whereIs(messageId) {
  const { items } = await session.rpc.queue.pendingItems();
  const busy = await isBusy(); // a message leaves the queue a moment before it is logged
  if (logged.has(messageId)) return "taken";
  return busy || items.some((item) => item.messageId === messageId) ? "queued" : "absent";
}

const methods = {
  state: async () => ({ busy: await isBusy() }),
  rename: ({ name }) => session.rpc.name.set({ name }),

  // Copilot's queue is in memory and Esc empties it, so mail for a busy session stays with the broker.
  // No `source` and no `agentMode`: the first would hide the message, the second change the session's mode.
  async deliver({ id, text }) {
    const sending = isBusy().then((busy) => (busy ? null : session.send({ prompt: text })));
    handed.set(id, sending);
    for (const kept of [handed, logged]) if (kept.size > MESSAGES_KEPT) kept.delete(kept.keys().next().value);
    return { taken: (await sending) !== null };
  },

  async trace({ id }) {
    if (!handed.has(id)) return { state: handed.size < MESSAGES_KEPT ? "absent" : "taken" };
    const messageId = await handed.get(id);
    if (messageId === null) return { state: "absent" };
    if ((await whereIs(messageId)) === "absent") await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
    return { state: await whereIs(messageId) };
  },
};

const bridge = connectBridge({
  net,
  fs,
  endpointFile: AXIOWL.endpoint,
  provider: "copilot_cli",
  info: async () => ({ instance, host: process.ppid, session: session.sessionId, busy: await isBusy() }),
  methods,
});

session.on(({ type, agentId, data }) => {
  if (agentId) return;
  if (type === "user.message") {
    bridge.emit("state", { busy: true });
    if (data.content?.startsWith("Message from ")) logged.add(data.messageId);
    else if ((data.source ?? "user") === "user" && !data.isAutopilotContinuation) bridge.emit("typed", {});
  } else if (type === "assistant.idle" || type === "session.idle") {
    methods.state().then((state) => bridge.emit("state", state), () => {});
  }
});

// Copilot logs /clear just as it logs /exit. The difference is that the same process has just opened a successor.
function wasCleared() {
  const sessions = path.dirname(session.workspacePath);
  const open = JSON.parse(fs.readFileSync(path.join(sessions, "..", "open-sessions-state.json"), "utf8"));
  return Object.entries(open).some(
    ([id, { openedAt }]) =>
      id !== session.sessionId &&
      Date.parse(openedAt) > Math.max(startedAt, Date.now() - SUCCESSOR_MS) &&
      fs.existsSync(path.join(sessions, id, `inuse.${process.ppid}.lock`)),
  );
}

// A file rather than an event, so that it is known to a broker that starts later.
process.on("SIGTERM", () => {
  try {
    if (wasCleared()) {
      fs.mkdirSync(AXIOWL.cleared, { recursive: true, mode: 0o700 });
      fs.writeFileSync(path.join(AXIOWL.cleared, session.sessionId), "");
    }
  } finally {
    process.exit(0);
  }
});
