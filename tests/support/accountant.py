"""An independent account of epsilon."""

from opacus.accountants import RDPAccountant


def opacus(*history, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(delta)
