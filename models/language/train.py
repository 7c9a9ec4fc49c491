"""Run from the repository's root: python -m models.language.train"""

from models.language.task import Language
from models.training import label_loss, train

if __name__ == "__main__":
    train(Language, label_loss, epochs=5, batch_size=64, rate=1e-2)
