"""How each agent is set up and started, and what it calls its tools. The settings are those of docs/agents.md."""

import json
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
WIKI = [sys.executable, str(HERE / "wiki.py")]
FILE, BEFORE, AFTER = "colours.txt", "The sky is ochre.", "The sky is blue."
PATCH = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"

Call = tuple[str, dict[str, object]]


@dataclass
class Client:
    first: list[str]
    """The command of the first turn, without its prompt."""
    later: list[str]
    read: Call
    edit: Call
    wiki: str
    search: Call | None = None
    """What it takes to load the wiki's tool."""
    environment: dict[str, str] = field(default_factory=dict)
    compacts: bool = True


@dataclass
class Setup:
    home: Path
    project: Path
    installed: Path
    address: str
    model: str
    context: int
    """The context length that the agent is told."""

    def documented(self, heading: str) -> str:
        page = (HERE / "../../docs/agents.md").read_text()
        block = re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        assert block, heading
        text = block[1].replace("localhost:8000", self.address).replace("qwen", self.model)
        return text.replace("131072", str(self.context))


def claude(setup: Setup) -> Client:
    environment = dict(re.findall(r"export (\w+)=(.*)", setup.documented("Claude Code")))
    environment |= dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"], "1")
    servers = json.dumps({"mcpServers": {"wiki": {"command": WIKI[0], "args": WIKI[1:]}}})
    wiki, path = "mcp__wiki__open_page", str(setup.project / FILE)
    command = ["claude", "--mcp-config", servers, "--allowedTools", wiki, "--permission-mode", "acceptEdits", "-p"]
    return Client(
        command,
        [*command, "--continue"],
        ("Read", {"file_path": path}),
        ("Edit", {"file_path": path, "old_string": BEFORE, "new_string": AFTER}),
        wiki,
        ("ToolSearch", {"query": f"select:{wiki}", "max_results": 1}),
        environment,
    )


def codex(setup: Setup) -> Client:
    """Codex has its free-form editing tool, and searches for tools, only with a model whose name it knows."""
    is_known = setup.model.startswith("gpt")
    (setup.home / ".codex").mkdir()
    (setup.home / ".codex/config.toml").write_text(
        'check_for_update_on_startup = false\nsandbox_mode = "workspace-write"\napproval_policy = "never"\n'
        + setup.documented("Codex")
        + "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        + f"[mcp_servers.wiki]\ncommand = {json.dumps(WIKI[0])}\nargs = {json.dumps(WIKI[1:])}\nrequired = true\n"
    )
    return Client(
        ["codex", "exec"],
        ["codex", "exec", "resume", "--last"],
        ("exec_command", {"cmd": f"cat {FILE}"}),
        ("apply_patch", {"input": PATCH}) if is_known else ("exec_command", {"cmd": f"apply_patch <<'E'\n{PATCH}\nE"}),
        "mcp__wiki__open_page",
        ("tool_search", {"query": "wiki page"}) if is_known else None,
    )


def opencode(setup: Setup) -> Client:
    settings = json.loads(setup.documented("OpenCode"))
    settings |= {"autoupdate": False, "share": "disabled", "mcp": {"wiki": {"type": "local", "command": WIKI}}}
    (setup.project / "opencode.json").write_text(json.dumps(settings))
    path, unwanted = str(setup.project / FILE), ["MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "AUTOUPDATE"]
    return Client(
        ["opencode", "run"],
        ["opencode", "run", "--continue"],
        ("read", {"filePath": path}),
        ("edit", {"filePath": path, "oldString": BEFORE, "newString": AFTER}),
        "wiki_open_page",
        environment={f"OPENCODE_DISABLE_{name}": "1" for name in unwanted},
    )


def ai_sdk(setup: Setup, provider: str) -> Client:
    (setup.installed / "models.mjs").write_text(setup.documented("AI SDK"))
    command = ["node", str(shutil.copy(HERE / "ai_sdk.mjs", setup.installed)), provider]
    read: Call = ("read", {"path": FILE})
    return Client(command, command, read, ("write", {"path": FILE, "text": AFTER}), "open_page", compacts=False)
