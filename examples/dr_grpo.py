"""Dr. GRPO (arXiv 2503.20783), with a cost on length as a setting and a metric of its own."""

import numpy as np

import ragenv
import ragenv_train


def dr_grpo(experience, settings, custom):
    cost = custom.length_cost * experience.mask_ET.sum(axis=1)
    ragenv.log_metric("length_cost", cost)
    scores, groups = experience.scores_E - cost, np.array(experience.groups_E)
    baselines = np.array([scores[groups == group].mean() for group in groups])
    return (scores - baselines)[:, None] * experience.mask_ET  # Not divided by the group's std.


if __name__ == "__main__":
    settings = {
        "advantage.estimator": dr_grpo,
        "custom.length_cost": 0.01,
        "loss.aggregation": "seq-mean-token-sum-norm",  # Nor by each episode's own length.
        "loss.norm_length": 10,
        "val.groups": 16,
    }
    result = ragenv_train.train(
        env="sokoban", model="tiny", steps=3, out="runs/dr-grpo", settings=settings
    )
    print(result.metrics[-1]["custom/length_cost"])
