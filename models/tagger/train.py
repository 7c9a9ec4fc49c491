"""Run from the repository's root: python -m models.tagger.train"""

from models.tagger.task import Tagger
from models.training import label_loss, train

if __name__ == "__main__":
    train(Tagger, label_loss, epochs=16, batch_size=24, rate=5e-3)
