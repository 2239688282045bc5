import re
from pathlib import Path

project = 'padertrainer'
extensions = ['sphinx.ext.autodoc']
default_role = 'literal'
exclude_patterns = ['_build']
autodoc_default_options = {'members': True, 'undoc-members': True}
autodoc_member_order = 'bysource'
autodoc_typehints = 'none'
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
html_show_copyright = False
# Wide enough for lines of code with 100 characters.
html_theme_options = {'page_width': '1200px', 'body_max_width': 'none', 'code_font_size': '0.82em'}

API = (Path(__file__).parent.parent / 'tests' / 'api.txt').read_text()
BASES = {name: bases.split(', ') for name, bases in re.findall(r'(\w+): class\((.*)\)', API)}
MEMBERS = set(re.findall(r'^[\w.]+\.(\w+)\.(\w+)(?:\(|$)', API, re.MULTILINE))


def skip_unlisted(app, what, name, member, skip, options):
    """Hide a member of a class unless api.txt lists it for that class or for one of its bases."""
    if what == 'module':
        return None
    owner = app.env.temp_data['autodoc:class']
    is_listed = any((kind, name) in MEMBERS for kind in [owner, *BASES.get(owner, [])])
    return None if is_listed else True


def setup(app):
    app.connect('autodoc-skip-member', skip_unlisted)
