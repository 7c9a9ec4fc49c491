"""The toolkit for loop bodies: what depends on the iteration, what can leave the loop, and running many at once."""

from deploykit.graph.bodies.dependence import by_need_of_state, dependents, hoist
from deploykit.graph.bodies.products import split_joined_products
from deploykit.graph.bodies.vmap import Vmap

__all__ = ["Vmap", "by_need_of_state", "dependents", "hoist", "split_joined_products"]
