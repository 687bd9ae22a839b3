// Runs in OpenCode's terminal interface, and only reports which sessions it shows and which its user has cleared.
// The server plugin is told neither.
import fs from "node:fs";
import net from "node:net";
import path from "node:path";

const LOOK_MS = 100;

// A file rather than an event, so that it outlasts OpenCode and is known to a broker that starts later.
function markCleared(session, isCleared) {
  const marker = path.join(AXIOWL.cleared, path.basename(session));
  try {
    if (!isCleared) return fs.rmSync(marker, { force: true });
    fs.mkdirSync(AXIOWL.cleared, { recursive: true, mode: 0o700 });
    fs.writeFileSync(marker, "");
  } catch {
    // A full or read-only disk must not take the user's terminal down.
  }
}

export default {
  id: "axiowl",
  async tui(api) {
    const visited = new Set();
    let shown = null;
    let conversation = null; // the root of the session last shown, until the home screen takes its place
    const state = () => ({ shown, visited: [...visited] });

    function rootOf(session) {
      const parent = api.state.session.get(session)?.parentID;
      return parent ? rootOf(parent) : session;
    }

    // All that /new and /clear do is go to the home screen. A switch to another session and a quit never pass it.
    function look() {
      const { name, params } = api.route.current;
      const now = (name === "session" && params?.sessionID) || null;
      if (name === "home" && conversation) {
        markCleared(conversation, true);
        conversation = null;
      }
      if (now === shown) return false;
      shown = now;
      if (now) {
        visited.add(now);
        conversation = rootOf(now);
        markCleared(conversation, false);
      }
      return true;
    }

    look();
    const bridge = connectBridge({
      net,
      fs,
      endpointFile: AXIOWL.endpoint,
      provider: "opencode_cli",
      info: () => ({ kind: "screen", ...state() }),
      methods: {},
    });
    const timer = setInterval(() => look() && bridge.emit("state", state()), LOOK_MS);
    timer.unref?.();
    api.lifecycle.onDispose(() => {
      clearInterval(timer);
      look();
      bridge.close();
    });
  },
};
