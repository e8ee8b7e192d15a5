"""Built-in problems."""

from cpi_jax._src.catalog.beds import usual_rule
from cpi_jax._src.catalog.chains import serial_chain, warehouse
from cpi_jax._src.catalog.inventory import base_stock, lost_sales, zipkin
from cpi_jax._src.catalog.queues import criss_cross, six_class
from cpi_jax._src.catalog.supply import dual_sourcing, perishable
from cpi_jax._src.catalog.tables import chain, corridor, garnet, two_state

__all__ = [
    "base_stock",
    "chain",
    "corridor",
    "criss_cross",
    "dual_sourcing",
    "garnet",
    "lost_sales",
    "perishable",
    "serial_chain",
    "six_class",
    "two_state",
    "usual_rule",
    "warehouse",
    "zipkin",
]
