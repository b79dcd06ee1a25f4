"""Lines of feature signs, each before its slot: `1:click 4021:3 77:29`."""

from slotrain.dataset.formats.pairs import PairFormat


class ValueSlot(PairFormat):
    slot_first = False
