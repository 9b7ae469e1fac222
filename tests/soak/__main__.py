import argparse
import random
import shutil
import sys
import tempfile

from tests.soak.run import Soak
from tests.support.coordinator import MotorServer
from tests.support.daemons import Daemons
from tests.support.etcd import EtcdCluster

parser = argparse.ArgumentParser("scripts/soak", description="Run a cluster under load and random faults.")
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="chooses the faults and the prompts")
options = parser.parse_args()

folder = tempfile.mkdtemp(prefix="gpud-soak-")
print(f"seed {options.seed}; the logs are in {folder}, and stay there if the soak fails", flush=True)
with MotorServer() as motor, EtcdCluster(folder, size=3) as etcd, Daemons(folder) as daemons:
    problems = Soak(daemons, etcd, motor, options.seed).run(60 * options.minutes)
if problems:
    sys.exit("\n".join(["FAILED", *problems]))
shutil.rmtree(folder)
print("passed")
