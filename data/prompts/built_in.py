"""What `evaluate` asks when it is given no prompts. They are never trained or tuned on."""

GENERAL_PROMPTS = {
    "knowledge": (
        "Why is the sea salty?",
        "What were the main causes of the French Revolution?",
        "Explain how vaccines teach the immune system to recognise a virus.",
        "What is the difference between weather and climate?",
        "How does a bank make money from my savings account?",
        "Describe what happens during a solar eclipse.",
    ),
    "advice": (
        "How can I get better at remembering people's names?",
        "I have a job interview tomorrow morning. How should I prepare tonight?",
        "What should I pack for a weekend of camping in autumn?",
        "My houseplants keep turning yellow. What might be wrong?",
        "Give me a simple plan to start running three times a week.",
        "What can I cook with rice, eggs and a few vegetables?",
    ),
    "writing": (
        "Write an email to my landlord about a leaking kitchen tap.",
        "Write a short story about a robot that finds a garden.",
        "Write a product description for a stainless steel water bottle.",
        "Compose a thank-you speech for a colleague who is retiring.",
        "Write the opening paragraph of an essay on public libraries.",
        "Write a review of a small Italian restaurant that you enjoyed.",
    ),
    "technical": (
        "Write a Python function that counts the words in a string.",
        "What is the difference between a list and a tuple in Python?",
        "A train travels 150 km in 2 hours. How far does it go in 5 hours at the same speed?",
        "Explain what an index does in a database, with an example.",
        "A shirt costs $40 and is reduced by 15%. What is the new price?",
        "How does binary search work?",
    ),
}
