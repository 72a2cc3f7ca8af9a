"""Prints a constraints file with every version that pip would install for the given requirements."""

import json
import subprocess
import sys

command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-"]
report = json.loads(subprocess.run([*command, *sys.argv[1:]], stdout=subprocess.PIPE, check=True).stdout)
versions = {each["metadata"]["name"].lower(): each["metadata"]["version"] for each in report["install"]}
print("# What `make` installs. `make constraints` renews it. The package itself takes ranges.")
for name, version in sorted(versions.items()):
    if name != "offmap":
        # A local label, such as torch's +cpu, exists in one index only.
        print(f"{name}=={version.partition('+')[0]}")
