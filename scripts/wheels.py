"""Collect the wheels that composer-ext needs on the host of stacks/offline-host.txt: `python scripts/wheels.py FOLDER`.

The versions are those of requirements.lock. It needs the network, and uv beside this Python.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
# They serve only object stores and the hub's data sets, and with what they need would double the size.
LEFT_OUT = ("boto3", "datasets")
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)] + ["--platform=manylinux2014_x86_64"]
MOST_BYTES = 50 << 20


def resolved(*arguments: str | Path) -> dict[str, str]:
    """Return the version of every package that some requirements come to, by name."""
    options = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28", "--no-header", "--no-annotate"]
    lines = subprocess.check_output([UV, "pip", "compile", "--quiet", *options, *arguments], cwd=ROOT, text=True)
    return dict(line.split("==") for line in lines.splitlines())


def main(folder: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as excludes:
        print(*LEFT_OUT, *resolved("stacks/offline-host.txt"), sep="\n", file=excludes, flush=True)
        overrides = ["--override=stacks/current-overrides.txt", f"--excludes={excludes.name}"]
        needed = resolved("pyproject.toml", "--constraint=requirements.lock", *overrides)
    lacking = [f"{name}=={version}" for name, version in needed.items()]

    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    pip = [sys.executable, "-m", "pip", "--quiet", "--quiet"]
    target = ["--only-binary=:all:", "--python-version=3.12", *PLATFORMS]
    subprocess.run([*pip, "download", "--no-deps", *target, "--dest", folder, *lacking], check=True)
    subprocess.run([UV, "build", "--quiet", "--wheel", "--no-create-gitignore", "--out-dir", folder, ROOT], check=True)

    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels in {folder}, of {sum(sizes) / 2**20:.1f} MiB.")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
