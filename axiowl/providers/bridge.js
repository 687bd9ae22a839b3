// The plugin's end of the bridge protocol (see bridge.py). Valid in ES modules and CommonJS, so the caller passes in
// node:net and node:fs. It never starts the broker, throws into its host or keeps its host alive.
// `info()` gives the hello's `info`, afresh at each connection. `methods` maps names to async functions.
function connectBridge({ net, fs, endpointFile, provider, info, methods }) {
  const RETRY_MS = 500;
  let socket = null;
  let greeted = false;
  let stopped = false;
  let early = null; // events raised after `info()` was asked and before the hello went out

  // Half a surrogate pair, as in a title cut short, would make the whole frame invalid.
  const wellFormed = (_, value) => (typeof value === "string" ? Buffer.from(value).toString() : value);
  const send = (to, frame) => !to.destroyed && to.write(JSON.stringify(frame, wellFormed) + "\n");
  const retry = () => {
    early = null;
    if (!stopped) setTimeout(dial, RETRY_MS).unref?.();
  };

  async function answer(to, { id, method, params }) {
    try {
      send(to, { id, result: (await methods[method](params)) ?? {} });
    } catch (error) {
      send(to, { id, error: String(error?.message ?? error) });
    }
  }

  async function dial() {
    let endpoint, hello;
    try {
      endpoint = (await fs.promises.readFile(endpointFile, "utf8")).split("\n");
      // A socket for a long state root lies under /tmp, where another user may remake its folder after a reboot.
      const ownerOf = async (path) => (await fs.promises.stat(path)).uid;
      const folder = endpoint[0] === "unix" && endpoint[1].replace(/[^/]*$/, "");
      if (folder && (await ownerOf(folder)) !== (await ownerOf(endpointFile))) return retry();
      early = [];
      hello = { axiowl: 1, role: "bridge", provider, pid: process.pid, info: await info() };
      if (stopped) return;
      socket = net.connect(endpoint[0] === "unix" ? endpoint[1] : { host: "127.0.0.1", port: Number(endpoint[1]) });
    } catch {
      return retry();
    }
    const own = socket;
    const [kind, , ourSecret, theirSecret] = endpoint;
    let proved = kind === "unix";
    let pending = "";
    const greet = () => {
      for (const frame of [hello, ...early]) send(own, frame);
      early = null;
      greeted = true;
    };
    own.unref?.();
    own.setEncoding("utf8");
    own.on("error", () => {});
    own.on("close", () => {
      greeted = false;
      retry();
    });
    if (proved) greet();
    else own.write(ourSecret + "\n");
    own.on("data", (chunk) => {
      const lines = (pending + chunk).split("\n");
      pending = lines.pop();
      for (const line of lines) {
        if (!proved) {
          if (line !== theirSecret) return own.destroy();
          proved = true;
          greet();
          continue;
        }
        try {
          const frame = JSON.parse(line);
          if (frame.method) answer(own, frame);
        } catch {
          return own.destroy();
        }
      }
    });
  }

  dial();
  return {
    // Dropped while the broker is away: whatever must survive that belongs in `info()` or in a method's answer.
    emit: (event, params) => (greeted ? send(socket, { event, params }) : early?.push({ event, params })),
    close() {
      stopped = true;
      socket?.destroy();
    },
  };
}
