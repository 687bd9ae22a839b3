// Stands in for Copilot Chat: the default chat participant, whose every step the scripted model decides.
// It also runs commands for the rig, which is how a test clicks on a chat in the list of sessions.
const fs = require("node:fs");
const http = require("node:http");
const vscode = require("vscode");

async function ask(path, body) {
  const answer = await fetch(process.env.TEST_MODEL_URL + path, { method: "POST", body: JSON.stringify(body) });
  return answer.json();
}

async function answer(request, _, stream, token) {
  const session = request.sessionId;
  const references = request.references.map((each) => String(each.value));
  const action = await ask("/vscode/turn", { session, text: request.prompt, references });
  if (action.tool) {
    const find = () => vscode.lm.tools.find((tool) => tool.name.endsWith(action.tool));
    while (!find() && !token.isCancellationRequested) await new Promise((resolve) => setTimeout(resolve, 100));
    const options = { input: action.arguments, toolInvocationToken: request.toolInvocationToken };
    const result = await vscode.lm.invokeTool(find().name, options, token);
    await ask("/vscode/turn", { session, text: "", results: result.content.map((part) => part.value) });
  }
  stream.markdown("ok");
  return {};
}

const model = {
  ...{ id: "m", name: "Scripted", family: "m", version: "1", maxInputTokens: 1e6, maxOutputTokens: 1e3 },
  ...{ isDefault: true, isUserSelectable: true, capabilities: { toolCalling: true } },
};

// A fake of the commands by which Copilot Chat runs and titles the sessions that it hosts itself.
function fakeCopilotCommands() {
  const file = ({ resource }, name) => `${process.env.HOME}/.copilot/session-state${resource.path}/${name}`;
  vscode.commands.registerCommand("workbench.action.chat.openSessionWithPrompt.copilotcli", async (request) => {
    const log = (type, data) => fs.appendFileSync(file(request, "events.jsonl"), JSON.stringify({ type, data }) + "\n");
    if (request.prompt.includes("IGNORED")) return;
    log("user.message", { content: request.prompt });
    await ask("/vscode/turn", { session: request.resource.toString(), text: request.prompt });
    log("assistant.turn_end", {});
  });
  vscode.commands.registerCommand("github.copilot.cli.sessions.setTitle", (item, title) => {
    const workspace = file(item, "workspace.yaml");
    fs.writeFileSync(workspace, fs.readFileSync(workspace, "utf8").replace(/^name: .*/m, `name: ${title}`));
  });
}

exports.activate = () => {
  vscode.lm.registerLanguageModelChatProvider("scripted", {
    provideLanguageModelChatInformation: () => [model],
    provideLanguageModelChatResponse: async () => {},
    provideTokenCount: async () => 1,
  });
  vscode.chat.createChatParticipant("test.participant", answer);
  fakeCopilotCommands();
  serve(); // not awaited: listing the models waits for this activation to end
};

async function serve() {
  await vscode.lm.selectChatModels({ vendor: "scripted" });
  // Skips the warning that VS Code shows when every tool is approved by a setting.
  await vscode.commands.executeCommand("setContext", "vscode.chat.tools.global.autoApprove.testMode", true);

  const server = http.createServer(async (request, response) => {
    const revive = (_, value) => (value?.uri ? vscode.Uri.parse(value.uri) : value);
    const [command, ...args] = JSON.parse(Buffer.concat(await request.toArray()).toString(), revive);
    await vscode.commands.executeCommand(command, ...args).then(null, () => (response.statusCode = 500));
    response.end();
  });
  server.listen(0, "127.0.0.1", () => {
    const folder = vscode.workspace.workspaceFolders[0].uri.fsPath;
    ask("/vscode/window", { folder, port: server.address().port, pid: process.pid });
  });
}
