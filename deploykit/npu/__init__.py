"""Rockchip's NPU: which parts of a graph go to it, and Rockchip's toolkit, which compiles and simulates them."""
