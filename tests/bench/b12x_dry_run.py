"""Run the b12x peers through b12x's host code and its compiler, for SM120."""

import gc
import json
import sys
from pathlib import Path

from glowplug.backends.b12x import dry_run
from glowplug.bench.peers.b12x import PEERS
from glowplug.target import Target
from tests.backends.b12x.moe_references import moe_weights
from tests.backends.b12x.references import fill_outputs
from tests.bench.b12x_flashinfer_support import find, rehearse
from tests.bench.test_b12x_peer import REFUSED, TAKEN

if __name__ == "__main__":
    record = dry_run.enter(Target.parse("rtx5090"))
    fill_outputs()
    outcomes = {
        key: rehearse(find(PEERS, name, case), case, record.launches, record.compiled.__len__)
        for key, (name, case, *_) in (TAKEN | REFUSED).items()
    }
    gc.collect()
    outcomes["first weights freed"] = moe_weights[0]() is None
    Path(sys.argv[1]).write_text(json.dumps(outcomes))
