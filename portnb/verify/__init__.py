"""`--verify`: one step of the ported code beside one of the original on the CPU, both on copies."""

from portnb.verify.verifier import Verifier

__all__ = ["Verifier"]
