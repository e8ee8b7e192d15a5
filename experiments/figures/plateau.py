"""The two-state plateau, the paper's Figures 2 and 3: python -m experiments.figures.plateau"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from jax.scipy.special import logit

import cpi_jax
from cpi_jax import catalog, methods
from experiments.figures.common import panels, run_script, trace

ESCAPED = 1.5


def stationary_j(leaving):
    """ρ(j), from the probability of switching in each state."""
    return leaving[0] / leaving.sum()


def average_reward(leaving):
    rho = stationary_j(leaving)
    return (1 - rho) * (1 - leaving[0]) + 2 * rho * (1 - leaving[1])


@jax.jit
def gradient_flow(logits, times):
    """The average reward and ρ(j) along dθ/dt = ∇η, with one logit of staying in each state."""
    ascent = jax.grad(lambda theta: average_reward(jax.nn.sigmoid(-theta)))
    leaving = jax.nn.sigmoid(
        -odeint(lambda theta, _: ascent(theta), logits, times, rtol=1e-10, atol=1e-10)
    )
    return jax.vmap(average_reward)(leaving), jax.vmap(stationary_j)(leaving)


def main(quick):
    figure, (reward_axes, rho_axes, method_axes) = panels(3)
    findings = {}
    with jax.enable_x64():
        times = jnp.linspace(0, 2.5e7, 10_001)
        starts = {
            "stay (0.8, 0.1)": logit(jnp.array([0.8, 0.1])),
            "logits (1.4, −2.3)": jnp.array([1.4, -2.3]),
        }
        for name, logits in starts.items():
            reward, rho = map(np.asarray, gradient_flow(logits, times))
            reward_axes.plot(times, reward, label=name)
            rho_axes.plot(times, np.log10(rho))
            findings[name] = float(times[(reward > ESCAPED).argmax()]), float(np.log10(rho.min()))
    reward_axes.set(xlabel="time", ylabel="average reward", title="Gradient flow")
    rho_axes.set(xlabel="time", ylabel="log₁₀ ρ(j)", title="Stationary probability of j")
    reward_axes.legend()

    table, first = catalog.two_state(discount=0.99), np.array([[0.8, 0.2], [0.1, 0.9]])
    rivals = {
        "npg, exact, η = 0.01": methods.NPG(
            exact=True, learning_rate=0.01, iterations=12, max_updates=12
        )
    }
    if not quick:
        rivals["cpi, sampled, one-step chooser"] = cpi_jax.CPI(
            chooser=cpi_jax.choosers.Pooled(plan=False)
        )

    def measure(policy):
        # A trace of switching gives a deterministic policy a stationary distribution.
        return average_reward(jnp.maximum(policy.table[:, 1], jnp.array([1e-20, 1e-30])))

    for name, algorithm in rivals.items():
        rewards, _ = jax.jit(
            lambda algorithm: trace(table, algorithm, jax.random.key(0), 1e7, 12, measure, first)
        )(algorithm)
        method_axes.plot(rewards, "o-", label=name)
        findings[name] = int((rewards > ESCAPED).argmax()) if (rewards > ESCAPED).any() else None
    method_axes.set(xlabel="round", ylabel="average reward", title="From stay (0.8, 0.1), γ = 0.99")
    method_axes.legend()
    return figure, findings


if __name__ == "__main__":
    run_script(main)
