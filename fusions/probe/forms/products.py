"""Matrix products."""

from fusions.probe.case import Case
from fusions.probe.draft import Draft
from fusions.probe.forms.table import form

_EQUATIONS = (
    "ij,jk->ik",
    "ij->ji",
    "ij->i",
    "ij->",
    "i,i->",
    "i,j->ij",
    "ii->i",
    "ii",
    "ij,jk",
    "ij,ij->ij",
    "bij,bjk->bik",
    "bhqd,bhkd->bhqk",
    "bqhd,bkhd->bhqk",
    "bhwc,hkc->bhwk",
    "bqc,bchw->bqhw",
    "ij,jk,kl->il",
    "...ij,...jk->...ik",
    "...ii->...i",
    "i...j,j->i...",
    "ij, kj -> ik",
    "aB,Bc->ac",
    "ba",
    ",".join("i" * 9) + "->i",
)


@form("MatMul", variety=6)
def _matmul(d: Draft) -> Case:
    rows, inner, columns = d.rows(129), d.length(), d.length(129)
    batch = [d.length(3) for _ in range(d.rank(0, 3) if d.dice.chance() else 0)]
    left = [inner] if d.dice.chance(0.1) else [*d.broadcast_to(batch), rows, inner]
    right = [inner] if d.dice.chance(0.1) else [*d.broadcast_to(batch), inner, columns]
    size = (3 / inner) ** 0.5
    return d.node(d.data(left, large=1000), d.weight(right, -size, size))


@form("Gemm", variety=5)
def _gemm(d: Draft) -> Case:
    rows, inner, columns = d.rows(129), d.length(), d.length(129)
    turns_left, turns_right = d.dice.maybe(1), d.dice.maybe(1)
    has_addend = d.opset < 11 or d.dice.chance(0.7)
    return d.node(
        d.data([inner, rows] if turns_left else [rows, inner]),
        d.weight([columns, inner] if turns_right else [inner, columns]),
        d.weight(d.broadcast_to([rows, columns]), -9, 9) if has_addend else None,
        transA=turns_left,
        transB=turns_right,
        alpha=d.dice.pick(None, None, 0.5, 0.0),
        beta=d.dice.pick(None, None, 2.0, 0.0),
    )


@form("Einsum", variety=3)
def _einsum(d: Draft) -> Case:
    equation = d.dice.among(_EQUATIONS)
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    letters = dict.fromkeys("".join(terms))
    lengths = {letter: [d.length(33 if len(letters) < 4 else 7)] for letter in letters}
    lengths["."] = [d.length(3) for _ in range(d.rank(0, 2))]
    operands = (d.data([n for letter in term for n in lengths[letter]]) for term in terms)
    return d.node(*operands, equation=equation)
