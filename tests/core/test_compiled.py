import subprocess
import sys

SCRIPT = """
import torch
from sklearn.tree import DecisionTreeRegressor
from torchhdr import TreeNetwork

x = torch.arange(500.0)[:, None]
network = TreeNetwork.from_model(DecisionTreeRegressor().fit(x, x[:, 0]))
torch.set_num_threads(3)
network.predict(x)
assert torch.get_num_threads() == 3
loader = torch.utils.data.DataLoader(
    [x], None, collate_fn=network.predict, num_workers=1, multiprocessing_context="fork"
)
assert torch.equal(next(iter(loader)), x[:, 0])
"""


def test_kernels_keep_the_thread_count_and_survive_a_fork():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
