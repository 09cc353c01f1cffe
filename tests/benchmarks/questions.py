"""Easy questions for a chat model, each with a pattern that a right reply contains. A model wrote them.

Settings are chosen on VALIDATION, and the manual's figures are on TEST.
"""

import re

import torch

TEST = {
    "What is the capital of Italy?": "rome",
    "What is the capital of Japan?": "tokyo",
    "Which country is Madrid in?": "spain",
    "On which continent is Kenya?": "africa",
    "Which river flows through Egypt?": "nile",
    "What is the largest ocean on Earth?": "pacific",
    "In which city is the Eiffel Tower?": "paris",
    "What language do people speak in Germany?": r"german\b",
    "What is the highest mountain in the world?": "everest",
    "Which country is famous for kangaroos?": "australia",
    "Which planet is known as the Red Planet?": "mars",
    "What is the largest planet in the solar system?": "jupiter",
    "Which star is closest to the Earth?": "sun",
    "What is the chemical formula of water?": "h2o",
    "Which gas do humans need to breathe?": "oxygen",
    "Which organ pumps blood through the body?": "heart",
    "What force makes things fall to the ground?": "gravit",
    "What is frozen water called?": "ice",
    "By what process do plants make food from sunlight?": "photosynthesis",
    "What do bees make?": "honey",
    "Which animal is called the king of the jungle?": "lion",
    "What is a baby dog called?": "pupp",
    "What is the largest animal in the sea?": "whale",
    "How many legs does a dog have?": r"four|4\b",
    "What color is a ripe banana?": "yellow",
    "What color is grass?": "green",
    "Which fruit is wine made from?": "grape",
    "What is cheese made from?": "milk",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "leonardo|vinci",
    "Who was the first president of the United States?": "washington",
    "Who developed the theory of relativity?": "einstein",
    "Who was the first person to walk on the Moon?": "armstrong",
    "In which year did World War II end?": "1945",
    "How many days are there in a week?": r"seven|7\b",
    "How many minutes are there in an hour?": r"sixty|60\b",
    "Which day comes after Monday?": "tuesday",
    "What is the first month of the year?": "january",
    "What is 2 + 2?": r"four|4\b",
    "What is 5 times 3?": r"fifteen|15\b",
    "How many sides does a triangle have?": r"three|3\b",
    "What is the opposite of hot?": "cold|cool",
    "What is the plural of child?": "children",
    "How do you say thank you in Spanish?": "gracias",
    "What does CPU stand for?": "central processing unit",
    "Which keyword defines a function in Python?": r"def\b",
    "Which company makes the iPhone?": "apple",
    "What is the currency of the United States?": "dollar",
    "In which sport do players score a home run?": "baseball",
    "Which instrument has black and white keys?": "piano",
}

VALIDATION = {
    "What is the capital of Germany?": "berlin",
    "What is the capital of England?": "london",
    "What is the capital of Russia?": "moscow",
    "Which country is Beijing in?": "china",
    "On which continent is Brazil?": "south america",
    "Which river flows through London?": "thames",
    "What is the largest hot desert in the world?": "sahara",
    "In which city is the Statue of Liberty?": "new york",
    "What language do people speak in Mexico?": "spanish",
    "In which country is the Taj Mahal?": "india",
    "Which planet do we live on?": "earth",
    "Which planet is closest to the Sun?": "mercury",
    "Which planet is famous for its rings?": "saturn",
    "What is the chemical symbol of gold?": r"au\b",
    "Which gas do plants take from the air?": "carbon dioxide|co2",
    "Which organ do we think with?": "brain",
    "Which organs do we breathe with?": "lung",
    "At what temperature in Celsius does water boil?": "100",
    "Which molecule carries genetic information?": "dna",
    "What is the fastest land animal?": "cheetah",
    "Which animal has a long trunk?": "elephant",
    "What is a baby cat called?": "kitten",
    "What do pandas eat?": "bamboo",
    "How many legs does a spider have?": r"eight|8\b",
    "What color is the sky on a clear day?": "blue",
    "What color is snow?": "white",
    "Which country does pizza come from?": "ital",
    "What is bread made from?": "flour|wheat",
    "Who wrote Harry Potter?": "rowling",
    "Who painted The Starry Night?": "gogh",
    "Who invented the telephone?": "bell",
    "Who proposed the theory of evolution?": "darwin",
    "Who founded Microsoft?": "gates",
    "In which year did Columbus reach America?": "1492",
    "How many months are there in a year?": r"twelve|12\b",
    "How many hours are there in a day?": r"24\b|twenty-four",
    "Which day comes after Friday?": "saturday",
    "Which season is the coldest?": "winter",
    "What is 1 + 1?": r"two|2\b",
    "What is 10 times 10?": "100|hundred",
    "How many sides does a square have?": r"four|4\b",
    "What is the opposite of big?": "small|little",
    "What is the past tense of go?": "went",
    "How do you say hello in French?": "bonjour|salut",
    "What does HTML stand for?": "hyper ?text markup",
    "Which function shows text in Python?": "print",
    "Which company runs the most used search engine?": "google",
    "What is the currency of Japan?": "yen",
    "Which sport is played at Wimbledon?": "tennis",
    "Who treats sick people in a hospital?": "doctor|nurse|physician",
}


def replies(model, tokenizer, questions):
    """The likeliest reply to each question, of at most 40 tokens."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats,
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    with torch.no_grad():
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)
    texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return dict(zip(questions, texts, strict=True))


def count_right(questions, found):
    return sum(
        bool(re.search(rf"\b(?:{pattern})", found[question].lower()))
        for question, pattern in questions.items()
    )
