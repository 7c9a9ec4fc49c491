"""Run from the repository's root: python -m models.speaker.train"""

from models.speaker.task import Speaker
from models.training import label_loss, train

if __name__ == "__main__":
    train(Speaker, label_loss, epochs=10, batch_size=16, rate=3e-3)
