import numpy as np

from models.molecule.net import MoleculeNet
from models.task import Example, Split, Task, commonest_label_accuracy, packaged_file, shuffled

ELEMENTS = ["C", "N", "O", "S", "P", "F", "Cl", "Br", "I", "B"]
MOST_ATOMS = 64
HELD_OUT = 600


def read_molecules() -> list[Example]:
    from rdkit import Chem, rdBase  # only this data needs it

    rdBase.DisableLog("rdApp.*")
    lines = packaged_file("rdkit", "Data/NCI/first_5K.smi").read_text().splitlines()
    parsed = filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines))
    examples = []
    for molecule in {Chem.MolToSmiles(molecule): molecule for molecule in parsed}.values():
        atoms = list(molecule.GetAtoms())
        if len(atoms) <= MOST_ATOMS and all(a.GetSymbol() in ELEMENTS and a.GetTotalNumHs() < 4 for a in atoms):
            inputs = {
                "atoms": np.array([[ELEMENTS.index(atom.GetSymbol()) for atom in atoms]]),
                "bonds": Chem.GetAdjacencyMatrix(molecule)[None].astype(np.float32),
            }
            examples.append(Example(inputs, np.array([atom.GetTotalNumHs() for atom in atoms])))
    return examples


class Molecule(Task):
    """How many hydrogens each atom carries, from a skeleton without bond orders, as crystallography gives one.

    The first 5,000 compounds of the US National Cancer Institute's open database (public domain), as RDKit ships them.
    """

    name = "molecule"
    net = MoleculeNet
    baseline_rule = "the commonest count for the element and its number of neighbours"

    def split(self) -> Split:
        examples = shuffled(read_molecules())
        return Split(examples[HELD_OUT:], examples[:HELD_OUT])

    def baseline(self, split: Split) -> float:
        keys = [np.stack([e.inputs["atoms"][0], e.inputs["bonds"][0].sum(1)], 1) for part in split for e in part]
        return commonest_label_accuracy(split, keys)
