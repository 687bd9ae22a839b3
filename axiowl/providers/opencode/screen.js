// Runs in OpenCode's terminal interface, and only reports which sessions it shows. The server plugin is not told that.
import fs from "node:fs";
import net from "node:net";

const LOOK_MS = 100;

export default {
  id: "axiowl",
  async tui(api) {
    const visited = new Set();
    let shown = null;
    const state = () => ({ shown, visited: [...visited] });

    function look() {
      const { name, params } = api.route.current;
      const now = (name === "session" && params?.sessionID) || null;
      if (now === shown) return false;
      shown = now;
      if (now) visited.add(now);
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
      bridge.close();
    });
  },
};
