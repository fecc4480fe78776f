"""Says how many cards of each kind `sharded.py` needs. It needs PyTorch's CUDA build, but no GPU.

For example: python examples/how_many_cards.py l4 a100-40gb h100
"""

import subprocess
import sys
from pathlib import Path

JOB = Path(__file__).with_name("sharded.py")


def fits(card: str, count: int) -> bool:
    """One process stands for all the ranks, so a trial takes seconds for any count."""
    options = ["--dry-run", f"--gpu={card}", f"--world-size={count}", "--steps=2"]
    command = [sys.executable, "-m", "pytest_devmem", "run", *options, str(JOB)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"  {count} x {card}: {(done.stdout or done.stderr).splitlines()[-1]}")
    return done.returncode == 0


for card in sys.argv[1:]:
    needed = next((count for count in (2, 4, 8, 16, 32, 64) if fits(card, count)), "over 64")
    print(f"{card}: {needed} cards")
