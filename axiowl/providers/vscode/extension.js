// One copy runs in each window. VS Code has no command that sends to a named native chat: `submit` goes to whichever
// chat had the focus last. So each act brings the chat forward, proves that it is the right one and is free, submits,
// watches the text arrive, and puts the user's editor back. A user who switches chats in that instant can still divert
// a message; that is detected, not prevented.
const vscode = require("vscode");

const CHAT = "workbench.action.chat.";
const NEW_CHAT = "workbench.action.openChat";
const COMMANDS = [NEW_CHAT, ...["submit", "export", "inspectChatModel"].map((name) => CHAT + name)];
const COPILOT_PROMPT = CHAT + "openSessionWithPrompt.copilotcli";
const COPILOT_TITLE = "github.copilot.cli.sessions.setTitle";
// 1.139 can submit around a draft, and shows extensions its chat boxes as documents. 1.114 does neither.
const KEEPS_DRAFT = vscode.version.localeCompare("1.139", "en", { numeric: true }) >= 0;
const EXPORTS = "axiowl-export";
// For its first five seconds or so a window knows no `/rename`, and would hand that to the model as a prompt.
const SLASH_COMMANDS_AT = Date.now() + 10_000;
const CANCELLED = 2;
const PATIENCE_MS = 20_000;
const EDITOR_QUIET_MS = 1_500;
const CHAT_BOX_QUIET_MS = 60_000;
// VS Code shows extensions no document over 50 MB, so a larger inspection could be neither read nor closed.
const INSPECTABLE_BYTES = 24_000_000;

const run = vscode.commands.executeCommand;
const tabGroups = vscode.window.tabGroups;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const allTabs = () => tabGroups.all.flatMap((group) => group.tabs);
const activeTab = () => tabGroups.activeTabGroup.activeTab;
const tabTitled = (title) => allTabs().find((tab) => tab.label === title && !tab.input?.uri);
const filledChatBoxes = () =>
  vscode.workspace.textDocuments.filter((box) => box.uri.scheme === "chatSessionInput" && box.getText());

// Nothing was submitted. The message is one of the words that handoff.py explains.
class NotNow extends Error {}

async function offers(...commands) {
  const offered = await vscode.commands.getCommands();
  return commands.every((name) => offered.includes(name));
}

async function eventually(look) {
  const deadline = Date.now() + PATIENCE_MS;
  for (let pause = 10; ; pause = Math.min(pause * 2, 500)) {
    const found = await look();
    if (found || Date.now() > deadline) return found;
    await sleep(pause);
  }
}

// `export` writes to any file system. This one is in memory, so no transcript touches the disk.
let exported = null;
const refuse = () => Promise.reject(vscode.FileSystemError.NoPermissions());
const exportFiles = {
  ...{ readFile: refuse, readDirectory: refuse, createDirectory: refuse, delete: refuse, rename: refuse },
  onDidChangeFile: new vscode.EventEmitter().event,
  watch: () => new vscode.Disposable(() => {}),
  writeFile: (_, bytes) => void (exported = bytes),
  stat: ({ path }) => ({ type: vscode.FileType[path === "/" ? "Directory" : "File"], ctime: 0, mtime: 0, size: 0 }),
};

// The chat that `submit` would go to. An export holds no session id; its first request's id stands for one.
async function focusedChat() {
  exported = null;
  await run(CHAT + "export", vscode.Uri.from({ scheme: EXPORTS, path: "/chat.json" }));
  const bytes = exported;
  const requests = bytes ? JSON.parse(Buffer.from(bytes).toString()).requests : [];
  return { requests, first: requests[0]?.requestId ?? "", size: bytes?.length ?? 0 };
}

// A turn that runs or awaits approval is exported as cancelled just now. One really cancelled keeps its time.
async function isBusy(chat) {
  const state = chat.requests.at(-1)?.modelState;
  if (state?.value !== CANCELLED) return false;
  await sleep(2);
  return (await focusedChat()).requests.at(-1)?.modelState?.completedAt !== state.completedAt;
}

// The focused chat's session id and draft, which only this command tells. It opens them as an untitled document.
// `leave(sessionId)` must take the focus from that: one key pressed in it once it is emptied, and closing it would ask
// whether to save, in a dialog that holds up every message for this window.
async function inspect(leave) {
  const before = new Set(vscode.workspace.textDocuments);
  await run(CHAT + "inspectChatModel");
  const isReport = (each) => !before.has(each) && each.isUntitled && each.getText().includes("# Chat Model Inspection");
  const report = await eventually(() => vscode.workspace.textDocuments.find(isReport));
  if (!report) throw new NotNow("unproved");
  const text = report.getText();
  const model = JSON.parse(text.slice(text.lastIndexOf("\n```json") + 8, text.lastIndexOf("\n```")));
  await leave(model.sessionId);
  // An edit is refused if a key has changed the document meanwhile.
  const isEmptied = await eventually(() => {
    const edit = new vscode.WorkspaceEdit();
    edit.delete(report.uri, new vscode.Range(0, 0, report.lineCount, 0));
    return report.isClosed || vscode.workspace.applyEdit(edit);
  });
  const tabs = allTabs().filter((tab) => tab.input?.uri?.toString() === report.uri.toString());
  if (isEmptied) await tabGroups.close(tabs, true);
  return model;
}

// Unlike the chat commands that open a session, this leaves a chat in the side bar where it is.
function showInTab(id, title) {
  const path = "/" + Buffer.from(id).toString("base64url");
  const viewColumn = tabTitled(title)?.group.viewColumn;
  const chat = vscode.Uri.from({ scheme: "vscode-chat-session", authority: "local", path });
  return run("vscode.open", chat, { preview: false, viewColumn });
}

// Proves that the focused tab is session `id` (any, if that is empty) and has no draft, and returns its id.
async function vet(chat, id, title) {
  if (chat.size > INSPECTABLE_BYTES) throw new NotNow("too_long");
  const { sessionId, inputState } = await inspect((found) => showInTab(id || found, title));
  if (id && sessionId !== id) throw new NotNow("unproved");
  if (inputState?.inputText || inputState?.attachments?.length) throw new NotNow("draft");
  const again = await focusedChat();
  if (again.first !== chat.first || again.requests.length !== chat.requests.length) throw new NotNow("unproved");
  return sessionId;
}

// Runs `act` in the tab that `open` brings forward, then gives the user's editor back.
async function inTab(open, act, { keep = false } = {}) {
  const place = (tab) => tab && `${tab.group.viewColumn} ${tab.group.tabs.indexOf(tab)}`;
  const [count, from] = [allTabs().length, place(activeTab())];
  await open();
  const [ours, isNew] = [place(activeTab()), allTabs().length > count];
  try {
    return await act();
  } finally {
    if (ours && place(activeTab()) === ours && !activeTab().input?.uri) {
      if (isNew && !keep) await tabGroups.close(activeTab());
      else if (from && (isNew || from !== ours)) await run("workbench.action.openPreviousRecentlyUsedEditor");
    }
  }
}

function submit(inputValue) {
  const acceptInputOptions = { preserveInput: true, preserveFocus: true, enableImplicitContext: false };
  return run(CHAT + "submit", { inputValue, acceptInputOptions });
}

async function retitle(title) {
  await submit(`/rename ${title}`);
  await eventually(() => activeTab()?.label === title);
}

const typing = {
  inEditor: 0,
  inChatBox: new WeakMap(),
  get now() {
    const isFresh = (box) => Date.now() - (this.inChatBox.get(box) ?? 0) < CHAT_BOX_QUIET_MS;
    return Date.now() - this.inEditor < EDITOR_QUIET_MS || filledChatBoxes().some(isFresh);
  },
};

// Runs `act(chat)` once `submit` is sure to reach this session, and to disturb nothing in it.
async function inChat({ id, title, first }, act, { needsTab = false } = {}) {
  const isPlain = (chat) => KEEPS_DRAFT && first && chat.first === first && !filledChatBoxes().length;
  async function whenFree(chat) {
    if (await isBusy(chat)) throw new NotNow("busy");
    if (!isPlain(chat)) await vet(chat, id, title);
    return act(chat);
  }
  const focused = await focusedChat();
  if (!needsTab && isPlain(focused)) return whenFree(focused);
  return inTab(
    () => showInTab(id, title),
    async () => whenFree(await focusedChat()),
  );
}

let hasCommands = false;
let hasModel = false;
async function checkWindow(notBefore = 0) {
  if (Date.now() < notBefore) throw new NotNow("starting");
  hasCommands ||= await offers(...COMMANDS);
  if (!hasCommands) throw new NotNow("no_commands");
  // Without a model the request would show in the chat, fail, and reach no agent.
  hasModel ||= (await vscode.lm.selectChatModels()).length > 0;
  if (!hasModel) throw new NotNow("no_model");
  // Keys pressed while a chat has the focus would go into it.
  if (typing.now) throw new NotNow("typing");
}

const nativeMethods = {
  // All that can be told of a chat without moving the focus.
  async peek({ chat: { first, title } }) {
    const focused = await focusedChat();
    const shown = Boolean(first) && focused.first === first;
    return {
      shown,
      busy: shown && (await isBusy(focused)),
      has_tab: Boolean(tabTitled(title)),
      approves_all: vscode.workspace.getConfiguration("chat.tools.global").get("autoApprove") === true,
    };
  },

  async send({ chat, text }) {
    await checkWindow();
    return inChat(chat, async (before) => {
      const known = new Set(before.requests.map((request) => request.requestId));
      const isOurs = (request) => request.message?.text === text && !known.has(request.requestId);
      await submit(text);
      const holder = await eventually(async () => {
        const now = await focusedChat();
        return now.requests.some(isOurs) && now;
      });
      if (!holder) return { landed: "unknown" };
      // Requests that the user has undone are dropped as the next is sent.
      const wasBlank = before.requests.every((request) => request.shouldBeRemovedOnSend);
      const isSame = holder.first === before.first || (wasBlank && isOurs(holder.requests[0]));
      return { landed: isSame ? "here" : "elsewhere" };
    });
  },

  async rename({ chat, title }) {
    await checkWindow(SLASH_COMMANDS_AT);
    return inChat(chat, () => retitle(title), { needsTab: true });
  },

  async create({ title }) {
    await checkWindow(SLASH_COMMANDS_AT);
    async function name() {
      const chat = await focusedChat();
      if (chat.requests.length) throw new NotNow("unproved");
      const id = await vet(chat, "", "");
      await retitle(title);
      return { id };
    }
    return inTab(() => run(NEW_CHAT), name, { keep: true });
  },
};

const log = vscode.window.createOutputChannel("AxiOwl", { log: true });

// The methods share the window's focus, so they take turns, even across a restart of the broker.
let lastAct = Promise.resolve();
function oneAtATime(method) {
  return (params) => {
    const act = lastAct.then(() => method(params));
    lastAct = act.catch(() => {});
    return act.catch((error) => {
      if (error instanceof NotNow) return { wait: error.message };
      log.error(error);
      throw new Error("see the AxiOwl output channel"); // the cause may quote a chat
    });
  };
}

const copilotSession = (id) => vscode.Uri.from({ scheme: "copilotcli", path: "/" + id });
const copilotMethods = {
  offers: async () => ({ prompt: await offers(COPILOT_PROMPT) }),
  // Returns when the turn ends, and just the same if the session refused the prompt.
  prompt: async ({ id, text }) => void (await run(COPILOT_PROMPT, { resource: copilotSession(id), prompt: text })),
  rename: async ({ id, title }) => void (await run(COPILOT_TITLE, { resource: copilotSession(id) }, title)),
};

exports.activate = (context) => {
  const info = () => ({
    started: performance.timeOrigin,
    storage: context.storageUri?.fsPath ?? "",
    global_storage: context.globalStorageUri.fsPath,
    folders: (vscode.workspace.workspaceFolders ?? []).map(({ uri }) => uri.fsPath),
  });
  const link = { net: require("node:net"), fs: require("node:fs"), endpointFile: AXIOWL.endpoint, info };
  const methods = Object.fromEntries(Object.entries(nativeMethods).map(([name, each]) => [name, oneAtATime(each)]));
  const [program, ...args] = AXIOWL.mcp;
  context.subscriptions.push(
    vscode.workspace.registerFileSystemProvider(EXPORTS, exportFiles),
    vscode.lm.registerMcpServerDefinitionProvider("axiowl", {
      provideMcpServerDefinitions: () => [new vscode.McpStdioServerDefinition("axiowl", program, args)],
    }),
    vscode.lm.onDidChangeChatModels(() => (hasModel = false)),
    vscode.workspace.onDidChangeTextDocument(({ document }) => typing.inChatBox.set(document, Date.now())),
    vscode.window.onDidChangeTextEditorSelection(({ kind }) => {
      if (kind === vscode.TextEditorSelectionChangeKind.Keyboard) typing.inEditor = Date.now();
    }),
    // Last, so that a window in which any of the above failed is never offered mail.
    { dispose: connectBridge({ ...link, provider: "vscode_native", methods }).close },
    { dispose: connectBridge({ ...link, provider: "vscode_copilot_backed", methods: copilotMethods }).close },
  );
};
