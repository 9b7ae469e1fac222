// Views describe elements with `h`, and `render` changes only what differs, so that focus, selection and scrolling
// outlive an update. A string only ever becomes a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

/** `selector` is like "td.number". `key` keeps a list's item on its element, and `--name` sets a CSS variable. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  return { tag, props: { class: classes.join(" ") || null, ...props }, children };
}

const drawn = new WeakMap();

/** If the focused element moves it keeps the focus. If it goes, its panel gets it, so that Tab goes on from there. */
export function render(parent, ...children) {
  const focused = document.activeElement;
  const panel = focused?.closest(".panel");
  update(parent, children);
  if (!panel || (document.activeElement === focused && !focused.disabled)) return;
  if (focused.isConnected && !focused.disabled) return focused.focus({ preventScroll: true });
  panel.tabIndex = -1;
  panel.focus({ preventScroll: true });
}

function update(parent, children) {
  const views = children.flat(Infinity).filter((view) => view || view === 0);
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.identity, node]));
  const nodes = views.map((view, index) => {
    const identity = `${view.tag} ${view.props?.key ?? `#${index}`}`;
    const node = old.get(identity) ?? (view.tag ? document.createElement(view.tag) : new Text());
    old.delete(identity);
    if (view.tag) {
      assign(node, drawn.get(node)?.props ?? {}, view.props);
      update(node, view.children);
    } else if (node.data !== String(view)) {
      node.data = view;
    }
    drawn.set(node, { identity, props: view.props });
    return node;
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function assign(element, before, after) {
  for (const name in { ...before, ...after }) {
    const value = after[name] ?? null;
    if (name === "checked") element.checked = value;
    else if (name === "key" || value === (before[name] ?? null)) continue;
    else if (name.startsWith("on")) element[name] = value;
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value === null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}
