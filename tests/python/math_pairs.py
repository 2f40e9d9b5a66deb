"""Prints pairs of a response and a ground truth as JSON lines, with the scores of verl's `math` and `math_dapo` rewards.

Each answer below is a list of equivalent spellings. A pair is right exactly if both sides spell the same answer. `kind`
says how the response was generated.
"""

import contextlib
import io
import json
import random

from verl.utils.reward_score import math_dapo, math_reward

rng = random.Random(0)


def answers():
    a, b, c = rng.sample(range(2, 10), 3)
    n = rng.randrange(11, 999)
    big = rng.randrange(1000, 9_999_999)
    low, high = sorted((a, b))
    units = ["cm", "square units", "dollars", "ways", "miles per hour", "degrees", "km/h", "cm^2", "m$^3$", "apples"]
    unit = rng.choice(units)
    return [
        [f"{n}", f" {n} ", f"{n}.0", f"x={n}", f"x = {n}", f"\\${n}", f"{n}\\%", f"{n}^\\circ", f"{n}^{{\\circ}}",
         f"{n}\\text{{ {unit}}}", f"{n} \\text{{ {unit}}}", f"{n}\\,\\text{{ {unit}}}^2", f"\\text{{{n}}}", f"{n}."],
        [f"-{n}", f"- {n}", f"-{n}\\text{{ {unit}}}", f"k=-{n}", f"-\\!{n}"],
        [f"{big}", f"{big:,}", f"{big:,}".replace(",", ",\\!"), f"{big:,}".replace(",", "{,}"),
         f"{big:,}".replace(",", " "), f"{big:,}".replace(",", "\\,"), f"{big:,}".replace(",", "\\!")],
        [f"0.{n}7", f".{n}7", f"x= .{n}7", f"0.{n}70", f"0.{n}7\\text{{ {unit}}}"],
        ["\\frac{1}{2}", "0.5", ".5", "1/2", "\\frac12", "\\dfrac 1 2", "\\tfrac{1}{2}", "\\frac1{2}", "\\frac{2}{4}"],
        [f"\\frac{{{a}}}{{11}}", f"{a}/11", f"{a} / 11", f"\\dfrac{a}{{11}}", f"\\\\frac{{{a}}}{{11}}",
         f"\\frac {{{a}}} {{11}}"],
        [f"-\\frac{{{a}}}{{13}}", f"\\frac{{-{a}}}{{13}}", f"-{a}/13", f"- \\dfrac{{{a}}}{{13}}"],
        [f"{c}\\frac{{{low}}}{{{high}}}", f"{c} \\frac{low}{high}", f"{c} {low}/{high}", f"{c}\\tfrac{low}{high}"],
        [f"{c}{low}/{high}", f"\\frac{{{c}{low}}}{{{high}}}"],
        [f"{a}\\sqrt{{{b}}}", f"{a}\\sqrt{b}", f"{a} \\sqrt{{{b}}}", f"{a}\\sqrt {b}", f"{a}\\!\\sqrt{{ {b} }}",
         f"{a}\\sqrt{b}\\text{{ {unit}}}"],
        [f"\\frac{{\\sqrt{{{a}}}}}{{{b}}}", f"\\frac{{\\sqrt{a}}}{{{b}}}", f"\\dfrac{{\\sqrt{a}}}{b}"],
        [f"\\sqrt[3]{{{n}}}", f"\\sqrt[3]{{ {n} }}", f"\\sqrt[3] {{{n}}}"],
        [f"\\frac{{\\pi}}{{{a}}}", f"\\dfrac{{\\pi}}{a}", f"\\frac{{ \\pi }}{{{a}}}"],
        [f"{a}x^2+{b}x-{c}", f"{a}x^2 + {b}x - {c}", f"{a} x^{{2}}+{b} x-{c}", f"y={a}x^2+{b}x-{c}",
         f"{a}x^2+\n{b}x-{c}"],
        [f"({a},{b})", f"({a}, {b})", f"\\left( {a}, {b} \\right)", f"\\left({a},{b}\\right)"],
        [f"({b},{a})", f"({b}, {a})"],
        [f"[{a},\\infty)", f"\\left[ {a}, \\infty \\right)"],
        [f"(0.{a},{b})", f"( .{a}, {b})", f"(.{a},{b})"],
        [f"{a},{b},{n}0", f"{a}, {b}, {n}0"],
        [f"\\begin{{pmatrix}}{a}\\\\{b}\\end{{pmatrix}}", f"\\begin{{pmatrix}} {a} \\\\ {b} \\end{{pmatrix}}",
         f"\\begin{{pmatrix}}\n{a} \\\\\n{b}\n\\end{{pmatrix}}"],
        [f"\\begin{{pmatrix}}{a}{b}\\end{{pmatrix}}"],
        [f"{a}+{b}i", f"{a} + {b}i", f"z={a}+{b}i", f"{a} + {b} i"],
        ["\\text{(C)}", "\\text{(C)} ", "(C)"],
    ]


def near_misses():
    """Returns wrong answers that look much like their ground truths."""
    a, b = rng.sample(range(1, 10), 2)
    return [
        ("two numbers", f"{a} {b}", f"{a}{b}"),
        ("two numbers", f"{a} 1/2", f"{a}1/2"),
        ("two numbers", f"{a} 1/2", f"{a * 5}.5"),
        ("two numbers", f"{a}, {b}00", f"{a}{b}00"),
        ("no unit", f"{a}\\text{{ or }}{b}", f"{a}"),
        ("no unit", f"{a}\\text{{ or more}}", f"{a}"),
        ("no unit", f"{a}\\text{{ million}}", f"{a}"),
        ("no unit", f"{a}\\text{{ feet }}{b}", f"{a}"),
        ("no unit", "\\text{ even}", "\\text{ odd}"),
        ("no unit", f"{a}\\mathrm{{i}}", f"{a}"),
        ("no unit", f"{a}\\text{{ cm}} x", f"{a}"),
        ("another unit", f"{a}\\text{{ cm}}", f"{a}\\text{{ meters}}"),
        ("another unit", f"{a}\\text{{ a.m.}}", f"{a}\\text{{ p.m.}}"),
        ("no name", f"x<={a}", f"x>={a}"),
        ("no name", f"2x={a}", f"{a}"),
        ("another name", f"x={a}", f"y={a}"),
        ("arrow", f"{a}\\leftarrow x", f"{a}\\rightarrow x"),
        ("dots", f"0.{a}...", f"0.{a}"),
        ("braces", f"\\sqrt{a}{b}", f"\\sqrt{{{a}{b}}}"),
        ("braces", f"2^{a}{b}", f"2^{{{a}{b}}}"),
    ]


BOXES = ["So $\\boxed{{{}}}$.", "\\boxed{{0}}? No: \\[\\boxed{{{}}}\\]", "Hence $\\boxed {}$ it is.", "\\boxed {}"]
LINES = ["Answer: {}", "answer : ${}$", "Answer: 0\nANSWER:\n{}\nDone.", "**Answer:** {}", "Answer: $\\boxed{{{}}}$.",
         "Answer: an {} inches", "Answer: $\\overline{{{}}}.$ or $1$", "\\boxed{{{}}}" + "é" * 85,
         "Answer: \\mbox{{{}}}\n" + "é" * 280]


def show(kind, response, truth, right):
    with contextlib.redirect_stdout(io.StringIO()):
        scores = {"math": math_reward.compute_score(response, truth),
                  "math_dapo": math_dapo.compute_score(response, truth)["score"]}
    print(json.dumps({"kind": kind, "response": response, "truth": truth, "right": right, **scores}))


for _ in range(40):
    groups = answers()
    for group in groups:
        for _ in range(3):
            show("spelling", rng.choice(BOXES).format(rng.choice(group)), rng.choice(group), True)
            show("line", rng.choice(LINES).format(rng.choice(group)), rng.choice(group), None)
        other = rng.choice([other for other in groups if other is not group])
        show("other", rng.choice(BOXES).format(rng.choice(other)), rng.choice(group), False)
    for kind, answer, truth in near_misses():
        show(kind, BOXES[0].format(answer), truth, False)
    show("earlier box", "$\\boxed 1$? No: $\\boxed{2}$", "1", False)
