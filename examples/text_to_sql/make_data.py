"""Writes a made-up staff database, and 3,000 questions about it with the SQL that answers each."""

import json
import random
import sqlite3
from pathlib import Path

CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi"]
TEAMS = ["sales", "design", "support", "legal", "research"]
ASKED = {
    "How many people {} are there?": "COUNT(*)",
    "What is the average pay of people {}?": "AVG(salary)",
    "What do people {} earn in total?": "SUM(salary)",
    "What is the top pay among people {}?": "MAX(salary)",
    "What is the lowest pay among people {}?": "MIN(salary)",
    "How old is the oldest of the people {}?": "MAX(age)",
    "How old is the youngest of the people {}?": "MIN(age)",
    "What is the mean age of people {}?": "AVG(age)",
    "In which year did the latest of the people {} join?": "MAX(hired)",
    "How many different cities have people {}?": "COUNT(DISTINCT city)",
}
CONDITIONS = [
    (CITIES, {"based in {}": "city = '{}'", "based outside {}": "city != '{}'"}),
    (TEAMS, {"in the {} team": "team = '{}'", "not in the {} team": "team != '{}'"}),
    (range(30, 56), {"older than {}": "age > {}", "under {}": "age < {}", "aged {} or more": "age >= {}"}),
    (range(40, 81), {"paid over {}": "salary > {}", "paid at most {}": "salary <= {}"}),
    (range(2005, 2020), {"who joined before {}": "hired < {}", "with us since {} or later": "hired >= {}"}),
]  # fmt: skip

rng = random.Random(0)
Path("staff.db").unlink(missing_ok=True)
with sqlite3.connect("staff.db") as db:
    db.execute("CREATE TABLE staff (city, team, age, salary, hired)")
    for _ in range(120):
        numbers = [rng.randint(20, 65), rng.randint(25, 99), rng.randint(2000, 2024)]
        person = [rng.choice(CITIES), rng.choice(TEAMS), *numbers]
        db.execute("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", person)
    db.execute("CREATE INDEX by_city ON staff (city)")
    db.execute("CREATE INDEX by_team ON staff (team)")

questions = {}
while len(questions) < 3000:
    words, tests = [], []
    for values, forms in rng.sample(CONDITIONS, 2):
        value, form = rng.choice(values), rng.choice(list(forms))
        words.append(form.format(value))
        tests.append(forms[form].format(value))
    asked = rng.choice(list(ASKED))
    sql = f"SELECT {ASKED[asked]} FROM staff WHERE {' AND '.join(tests)}"
    # A question counts only if both conditions matter. With them swapped, it is the same question.
    partial = [f"SELECT {ASKED[asked]} FROM staff WHERE {test}" for test in tests]
    answer, *others = (db.execute(query).fetchone()[0] for query in [sql, *partial])
    if answer and answer not in others:
        row = {"question": asked.format(" and ".join(words)), "sql": sql}
        questions.setdefault((asked, frozenset(tests)), row)
Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions.values()))
