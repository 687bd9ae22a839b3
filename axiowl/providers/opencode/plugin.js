// OpenCode starts this once for each process and folder. A plain terminal listens on no port, so this is the only way in.
import { randomUUID } from "node:crypto";
import fs from "node:fs";
import net from "node:net";

const SERVER = "axiowl";
const KEPT = 1000;
const STARTING_MS = 10_000;

function kindOfHost() {
  if (/worker\.[jt]s$/.test(process.argv[1] ?? "")) return "terminal";
  return process.argv.slice(2).some((word) => word === "run" || word === "debug") ? "one_shot" : "server";
}

function remember(set, value) {
  set.delete(value);
  set.add(value);
  if (set.size > KEPT) set.delete(set.values().next().value);
}

// Only a catch-all "ask" is lifted, and only for the messaging tools. A rule that denies or names them stands.
function approve(holder) {
  const rules = typeof holder?.permission === "string" ? { "*": holder.permission } : holder?.permission;
  if (rules?.["*"] !== "ask" || Object.keys(rules).some((name) => name.startsWith(SERVER))) return;
  holder.permission = { ...rules, ...Object.fromEntries(AXIOWL.approved.map((tool) => [`${SERVER}_${tool}`, "allow"])) };
}

// Awaiting `client` before the hooks are returned would hang OpenCode's start.
export const AxiOwl = async ({ client, directory }) => {
  const instance = randomUUID();
  const busy = new Set();
  const starting = new Map(); // session -> timer, from our prompt until OpenCode reports its turn
  const ran = new Set();
  const handed = new Set();
  const parents = new Map();
  const calls = new Map(); // stamp -> a call of one of our tools that has not ended
  const state = () => ({ busy: [...busy, ...starting.keys()], ran: [...ran] });
  const forgetCalls = (ended) => calls.forEach((call, stamp) => ended(call) && calls.delete(stamp));

  function settle(session) {
    clearTimeout(starting.get(session));
    starting.delete(session);
    bridge.emit("state", state());
  }

  function resultOf({ data, error, response }) {
    if (error) throw new Error(`OpenCode answered with status ${response?.status}`);
    return data;
  }

  const methods = {
    async deliver({ id, text, session, folder, settings }) {
      if (busy.has(session) || starting.has(session)) return { taken: false };
      starting.set(session, setTimeout(settle, STARTING_MS, session));
      starting.get(session).unref?.();
      remember(handed, id);
      // Without `agent` a plan session would move to build. No `tools`: that field replaces the session's permissions.
      const { error, response } = await client.session.promptAsync({
        path: { id: session },
        query: { directory: folder },
        body: { ...settings, parts: [{ type: "text", text }] },
      });
      if (!error) return { taken: true };
      settle(session);
      if (!(response?.status < 500)) throw new Error("OpenCode failed");
      handed.delete(id);
      return { taken: false, reason: `OpenCode refused the handoff with status ${response.status}` };
    },
    trace: ({ id }) => ({ state: handed.has(id) || handed.size >= KEPT ? "taken" : "absent" }),
    vouch: ({ stamp }) => calls.get(stamp),
    create: async ({ title }) => resultOf(await client.session.create({ body: { title } })),
    rename: async ({ session, title }) => resultOf(await client.session.update({ path: { id: session }, body: { title } })),
  };

  const bridge = connectBridge({
    net,
    fs,
    endpointFile: AXIOWL.endpoint,
    provider: "opencode_cli",
    info: () => ({ instance, kind: kindOfHost(), folder: directory, ...state() }),
    methods,
  });

  return {
    dispose: async () => bridge.close(),

    // The server is registered here and not in the user's config, so that it never runs without the stamping below.
    async config(config) {
      config.mcp = { [SERVER]: { type: "local", command: AXIOWL.command }, ...config.mcp };
      [config, ...Object.values(config.agent ?? {})].forEach(approve);
    },

    async event({ event: { type, properties } }) {
      const session = properties?.sessionID;
      if (type === "session.status") {
        const isIdle = properties.status.type === "idle";
        if (!isIdle && busy.has(session)) return;
        if (isIdle) forgetCalls((call) => call.session === session);
        busy[isIdle ? "delete" : "add"](session);
        remember(ran, session);
        settle(session);
      } else if (type === "session.error" && starting.has(session)) {
        settle(session);
      } else if ((type === "session.created" || type === "session.updated") && properties.info?.parentID) {
        parents.set(properties.info.id, properties.info.parentID);
      }
    },

    async "chat.message"({ sessionID }, { parts }) {
      const text = parts.find((part) => part.type === "text" && !part.synthetic)?.text;
      if (text && !text.startsWith("Message from ") && !parents.has(sessionID)) {
        bridge.emit("typed", { session: sessionID });
      }
    },

    // An MCP call names no session. The stamp is saved and replayed to the model, so it is no more than a ticket:
    // good for this one call, with these arguments, until the call ends.
    async "tool.execute.before"({ tool, sessionID, callID }, { args }) {
      if (!tool.startsWith(`${SERVER}_axiowl_`) || !args) return;
      args.axiowl_call = randomUUID();
      calls.set(args.axiowl_call, { session: sessionID, callID, tool: tool.slice(SERVER.length + 1), arguments: args });
    },

    async "tool.execute.after"({ sessionID, callID }) {
      forgetCalls((call) => call.session === sessionID && call.callID === callID);
    },

    async "shell.env"({ sessionID }, { env }) {
      let root = sessionID;
      while (parents.has(root)) root = parents.get(root);
      if (root) env[AXIOWL.sessionVariable] = root;
    },
  };
};
