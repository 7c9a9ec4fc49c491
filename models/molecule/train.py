"""Run from the repository's root: python -m models.molecule.train"""

from models.molecule.task import Molecule
from models.training import label_loss, train

if __name__ == "__main__":
    train(Molecule, label_loss, epochs=20, batch_size=32, rate=5e-3)
