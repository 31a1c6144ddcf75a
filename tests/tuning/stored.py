"""Made-up findings, and ways to alter the record that holds them."""

import json

import glowplug as gp
from glowplug.backends.choices import Choice, Subject
from glowplug.cache.records import seal
from glowplug.tuning.record_store import ChoiceStore, Origin
from glowplug.tuning.records import Finding, Tuned

# As their drivers describe them.
RTX5090 = gp.Target("NVIDIA GeForce RTX 5090", 120, 170, 101376)
H100 = gp.Target("NVIDIA H100 80GB HBM3", 90, 132, 232448)
H200 = gp.Target("NVIDIA H200", 90, 132, 232448)
GEMM, MOE = Subject("a gemm", "triton", False), Subject("an moe", "b12x", True)


def tuned(*ranges, kernel="triton", budget=30.0, complete=True):
    findings = [Finding(Choice(*ends, kernel, (("warps", 4),)), 9.5, 12.0) for ends in ranges]
    return Tuned(tuple(findings), budget=budget, max_tokens=8192, complete=complete)


def kernels_of(found):
    return [(each.choice.first, each.choice.last, each.choice.kernel) for each in found.findings]


def record_path(folder, target):
    return folder / Origin.of(target).record_name


def edit(path, change):
    """Change a record's content, and give it the checksum of the new content."""
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(seal(content)))


def write_with_versions(folder, target, found, versions):
    """Write the record that a machine with some other library versions would. Return its path."""
    here = Origin.of(target)
    origin = Origin(here.name, here.arch, here.sms, here.toolchain | versions)
    ChoiceStore(folder).update(origin, found)
    return folder / origin.record_name
