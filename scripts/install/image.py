"""Runs the steps of configs/Dockerfile without a Docker engine, and then its entry point with ARGUMENTS.

Each stage gets a root from debootstrap, which stands in for its base image; a `rust` image also gets this machine's
toolchain. It needs root, debootstrap and util-linux. Roots that WORK already has are used again.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# So that a root reaches and trusts what this machine does.
MOUNTS = ["/proc", "/dev", "/etc/hosts", "/etc/resolv.conf"]
TRUST = dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE", "CARGO_HTTP_CAINFO"], "/etc/host-certificates.crt")


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


@dataclass
class Stage:
    root: Path
    folder: str = "/"
    environment: dict[str, str] = field(default_factory=dict)

    def start(self, image: str) -> None:
        if not self.root.exists():
            run("debootstrap", "--variant=minbase", "bookworm", self.root)
            if image.startswith("rust:"):
                sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
                run("cp", "-a", f"{sysroot}/bin", f"{sysroot}/lib", self.root / "usr/local")
        shutil.copy(CERTIFICATES, self.root / "etc/host-certificates.crt")
        (self.root / "etc/hosts").touch()
        self.environment = TRUST | {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}

    def command(self, words: list[str]) -> list[str]:
        root, variables = shlex.quote(str(self.root)), [f"{name}={value}" for name, value in self.environment.items()]
        mounts = [f"mount --rbind {path} {root}{path}" for path in MOUNTS]
        inside = shlex.join(["/usr/bin/env", "-i", "-C", self.folder, *variables, *words])
        return ["unshare", "--mount", "sh", "-ec", "; ".join([*mounts, f"exec chroot {root} {inside}"])]

    def copy(self, source: Path, target: str, ignored: list[str]) -> None:
        ignore = shutil.ignore_patterns(*ignored)
        shutil.copytree(source, self.root / target.lstrip("/"), ignore=ignore, dirs_exist_ok=True)


def build(work: Path, arguments: list[str]) -> list[str]:
    """Returns the command that starts the entry point."""
    text = (REPOSITORY / "configs/Dockerfile").read_text().replace("\\\n", "")
    ignored = (REPOSITORY / "configs/Dockerfile.dockerignore").read_text().split()
    for line in (line for line in text.splitlines() if line and not line.startswith("#")):
        print(line, flush=True)
        match line.split():
            case ["FROM", image, *alias]:
                stage = Stage(work / (alias[-1] if alias else "image"))
                stage.start(image)
            case ["RUN", *_]:
                run(*stage.command(["sh", "-c", line.removeprefix("RUN ")]))
            case ["COPY", source, target]:
                stage.copy(REPOSITORY / source, target, ignored)
            case ["COPY", origin, source, target]:
                stage.copy(work / origin.removeprefix("--from=") / source.lstrip("/"), target, [])
            case ["ENV", *settings]:
                stage.environment |= dict(setting.split("=", 1) for setting in settings)
            case ["WORKDIR", folder]:
                (stage.root / folder.lstrip("/")).mkdir(exist_ok=True)
                stage.folder = folder
            case ["EXPOSE", _]:
                pass
            case ["ENTRYPOINT", *_]:
                entry_point: list[str] = json.loads(line.removeprefix("ENTRYPOINT "))
            case _:
                raise ValueError(f"this instruction is not modelled: {line}")
    return stage.command([*entry_point, *arguments])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("arguments", metavar="ARGUMENTS", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.execvp("unshare", build(args.work.resolve(), args.arguments))
