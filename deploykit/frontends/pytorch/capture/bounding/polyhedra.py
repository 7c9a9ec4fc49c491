"""Convex polyhedra in exact arithmetic, by the double description method.

A vector's first number is the constant of an inequality, or the divisor of a point. Where that is 0, it is a direction.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce
from itertools import zip_longest
from operator import mul
from typing import Any, NamedTuple

Rational = int | Fraction
Vector = tuple[int, ...]
_MOST_RAYS = 150


class TooIntricate(Exception):
    """Going on would take too long."""


@dataclass(frozen=True)
class Linear:
    """A constant and the factor of each variable. A float may be up to `slack` away from that."""

    terms: tuple[Rational, ...]
    slack: Rational = 0

    @staticmethod
    def variable(place: int) -> "Linear":
        return Linear(_unit(place, place + 1))

    @property
    def constant(self) -> Rational | None:
        return None if self.slack or any(self.terms[1:]) else self.terms[0]

    def __add__(self, other: "Linear | Rational") -> "Linear":
        if not isinstance(other, Linear):
            return Linear((self.terms[0] + other, *self.terms[1:]), self.slack)
        return Linear(tuple(map(sum, zip_longest(self.terms, other.terms, fillvalue=0))), self.slack + other.slack)

    def __mul__(self, factor: Rational) -> "Linear":
        return Linear(tuple(factor * x for x in self.terms), max(factor, -factor) * self.slack)

    def __neg__(self) -> "Linear":
        return self * -1

    def __sub__(self, other: "Linear | Rational") -> "Linear":
        return self + -other


class Ray(NamedTuple):
    vector: Vector
    tight: int  # a bit for each cut that it lies on


@dataclass(frozen=True)
class Cone:
    size: int
    lines: Sequence[Vector]
    rays: Sequence[Ray] = ()
    cuts: int = 0

    @staticmethod
    def within(normals: Iterable[Vector], size: int) -> "Cone":
        """Given the generators of another cone, its own generators are the faces of that."""
        return reduce(Cone.cut, normals, Cone(size, [_unit(place, size) for place in range(size)]))

    @cached_property
    def generators(self) -> list[Vector]:
        return [*self.lines, *map(_negated, self.lines), *(ray.vector for ray in self.rays)]

    def cut(self, normal: Vector) -> "Cone":
        """The part where the product with the normal is at least 0, as Chernikova finds it."""
        bit = 1 << self.cuts
        for line in self.lines:
            if height := _dot(normal, line):
                pivot = line if height > 0 else _negated(line)
                lines = [_on_plane(normal, pivot, x) for x in self.lines if x is not line]
                rays = [Ray(_on_plane(normal, pivot, x), tight | bit) for x, tight in self.rays]
                return Cone(self.size, lines, [*rays, Ray(pivot, bit - 1)], self.cuts + 1)
        heights = [(_dot(normal, ray.vector), ray) for ray in self.rays]
        if not (below := [ray for height, ray in heights if height < 0]):
            return self
        above = [ray for height, ray in heights if height > 0]
        rays = [*above, *(Ray(x, tight | bit) for height, (x, tight) in heights if not height)]
        for a, b in ((a, b) for a in above for b in below):
            shared = a.tight & b.tight
            if not any(ray.tight & shared == shared and ray is not a and ray is not b for ray in self.rays):
                rays.append(Ray(_on_plane(normal, a.vector, b.vector), shared | bit))
        if len(rays) > _MOST_RAYS:
            raise TooIntricate
        return Cone(self.size, self.lines, rays, self.cuts + 1)


@dataclass(frozen=True)
class Polyhedron:
    """It is never empty."""

    cone: Cone

    @staticmethod
    def within(faces: Iterable[Vector], size: int) -> "Polyhedron":
        return Polyhedron(Cone.within([_unit(0, size), *faces], size))

    @property
    def size(self) -> int:
        return self.cone.size

    def where(self, *margins: Linear) -> "Polyhedron | None":
        """The part in which each can be at least 0."""
        cone = reduce(Cone.cut, (_whole((x + x.slack).terms) for x in margins), self.cone)
        return Polyhedron(cone) if any(ray.vector[0] for ray in cone.rays) else None

    def with_variable(self) -> "Polyhedron":
        """One more, which may have any value."""
        size, cone = self.size + 1, self.cone
        lines = [*((*line, 0) for line in cone.lines), _unit(size - 1, size)]
        return Polyhedron(Cone(size, lines, [Ray((*x, 0), tight) for x, tight in cone.rays], cone.cuts))

    def highest(self, form: Linear) -> Rational | float:
        heights = [(_dot(form.terms, x), x[0]) for x in self.cone.generators]
        if any(height > 0 and not divisor for height, divisor in heights):
            return math.inf
        return max(x if divisor == 1 else Fraction(x, divisor) for x, divisor in heights if divisor) + form.slack

    def bounds(self, form: Linear) -> tuple[Rational | float, Rational | float]:
        return -self.highest(-form), self.highest(form)

    def image(self, forms: Sequence[Linear]) -> list[Vector]:
        """The generators of the values that they have together."""
        points = [(x[0], *(_dot(form.terms, x) for form in forms)) for x in self.cone.generators]
        for rounded in {id(form): form for form in forms if form.slack}.values():  # copies of one float stay equal
            errors = [0, *(rounded.slack * (form is rounded) for form in forms)]
            points = [
                tuple(a + b * sign * x[0] for a, b in zip(x, errors, strict=True)) for x in points for sign in (1, -1)
            ]
        return list(dict.fromkeys(map(_whole, points)))


class Hull:
    """The least polyhedron that holds some points and directions."""

    def __init__(self, dual: Cone) -> None:
        self._dual, self.faces = dual, dual.generators

    @staticmethod
    def of(generators: Sequence[Vector]) -> "Hull":
        return Hull(Cone.within(generators, len(generators[0])))

    @cached_property
    def polyhedron(self) -> Polyhedron:
        return Polyhedron.within(self.faces, self._dual.size)

    def holds(self, generators: Sequence[Vector]) -> bool:
        return all(_dot(face, x) >= 0 for face in self.faces for x in generators)

    def joined(self, generators: Sequence[Vector]) -> "Hull":
        return Hull(reduce(Cone.cut, generators, self._dual))

    def widened(self, larger: "Hull", thresholds: Sequence[Vector]) -> "Hull":
        """Halbwachs' widening, which drops the faces that have moved.

        It adds the thresholds that still hold, and each plane that is parallel to one and has not had to move.
        """
        if len(larger._dual.lines) < len(self._dual.lines):  # it has gained a dimension, which cannot go on for ever
            return larger

        def touched(face: Vector) -> tuple[bool, ...]:
            return tuple(not _dot(face, ray.vector) for ray in self.polyhedron.cone.rays)

        steady, generators = set(map(touched, self.faces)), larger.polyhedron.cone.generators
        faces = [face for face in larger.faces if touched(face) in steady]
        faces += [face for face in thresholds if all(_dot(face, x) >= 0 for x in generators)]
        for form in dict.fromkeys(Linear((0, *face[1:])) * sign for face in thresholds for sign in (1, -1)):
            if (most := larger.polyhedron.highest(form)) == self.polyhedron.highest(form) != math.inf:
                faces.append(_whole((-form + Fraction(most)).terms))
        return Hull.of(Polyhedron.within(faces, self._dual.size).cone.generators)


def _unit(place: int, size: int) -> Vector:
    return (0,) * place + (1,) + (0,) * (size - place - 1)


def _negated(vector: Vector) -> Vector:
    return tuple(-x for x in vector)


def _dot(a: Sequence[Rational], b: Vector) -> Any:
    return sum(map(mul, a, b))


def _whole(numbers: Sequence[Rational]) -> Vector:
    """The least whole numbers in the same proportion."""
    scale = math.lcm(*[x.denominator for x in numbers])
    return _reduced([x.numerator * (scale // x.denominator) for x in numbers])


def _reduced(numbers: list[int]) -> Vector:
    common = math.gcd(*numbers)
    return tuple(x // common for x in numbers) if common > 1 else tuple(numbers)


def _on_plane(normal: Vector, above: Vector, other: Vector) -> Vector:
    """`other`, moved along a vector that lies above the plane."""
    if not (height := _dot(normal, other)):
        return other
    scale = _dot(normal, above)
    return _reduced([scale * x - height * y for x, y in zip(other, above, strict=True)])
